"""The whole preparation: ingest, hold out, learn the vocabulary, encode. Each stage does only what is not cached."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xlm_models.errors import UserError
from xlm_models.tokenizers import Tokenizer, load_tokenizer
from xlm_models.tokenizers.adapt import trimmed
from xlm_models.tokenizers.bpe import Code, parse_codes, require_packages
from xlm_platform.corpus.encode import TokenShard, encode_shard, finish
from xlm_platform.corpus.files.find import Found
from xlm_platform.corpus.held_out import Barred, HeldOut, hold_out
from xlm_platform.corpus.ingest.gather import Gathered, Key, gather
from xlm_platform.corpus.ingest.many_files import read_files
from xlm_platform.corpus.integrity import check_corpus, check_text
from xlm_platform.corpus.manifest import (
    Corpus,
    Language,
    Pair,
    Vocabulary,
    read_counts,
    vocabulary_digest,
    write_counts,
)
from xlm_platform.corpus.provenance import SourcedCorpus, SourceFile, source_file
from xlm_platform.corpus.text_shards import Text
from xlm_platform.corpus.vocabulary import draw_samples, learn_tokenizer, store_vocabulary
from xlm_platform.output.console import note, some_of
from xlm_platform.runtime.parallel_map import Map, MapStage, fill
from xlm_platform.settings.data import Data, Vocab
from xlm_platform.storage.cache import Cache, DamagedData, key_of
from xlm_platform.storage.lines import read_lines
from xlm_platform.storage.location import Location

_DATA_KEYS = {"languages", "max_languages", "aliases", "max_bytes", "held_out_share", "held_out_bytes"}


@dataclass(frozen=True)
class Unchanged:
    """Leads from the files' stamps straight to the corpus, past a record for each file."""

    corpus: str
    sources: list[SourceFile] = field(default_factory=list)


def prepare_corpus(
    found: Found,
    data: Data,
    vocab: Vocab,
    cache: Cache,
    run: Map,
    given: Tokenizer | None = None,
    thorough: bool = False,
) -> SourcedCorpus:
    """Prepare what is not cached, and make again what is damaged.

    `given` is the vocabulary of vocab.from or model.from. A `thorough` call reads every cached shard to verify it.
    """
    if vocab.kind == "bpe":
        require_packages()
    while True:
        try:
            return _prepare(found, data, vocab, cache, run, given, thorough or bool(cache.damaged))
        except DamagedData as damage:
            if damage.paths <= cache.damaged:
                raise
            note(f"{damage} Making that again from the text.")
            cache = cache.without(damage.paths)


def _prepare(
    found: Found, data: Data, vocab: Vocab, cache: Cache, run: Map, given: Tokenizer | None, thorough: bool
) -> SourcedCorpus:
    if given and vocab.trim:  # What the text needs shows once it is encoded.
        whole = _prepare(found, data, Vocab(), cache, run, given, thorough=False).corpus
        given = trimmed(given, [read_counts(cache, given.size, path) for path in whole.counts_paths], vocab.size)
    codes = _read_codes(vocab.codes) if vocab.codes else None
    settings = [vocab.model_dump(exclude={"origin", "codes"}), codes, given and vocabulary_digest(given.files)]
    stamps = [[(file.stamp, file.languages, file.guess) for file in files] for files in found.by_role.values()]
    shortcut = key_of(stamps, data.model_dump(include=_DATA_KEYS), data.codes_named(), settings)
    if (unchanged := cache.get(Unchanged, shortcut)) and (corpus := cache.get(Corpus, unchanged.corpus)):
        check_corpus(cache, corpus, run, thorough)
        return SourcedCorpus(corpus, unchanged.sources)

    read = {role: read_files(files, cache, run) for role, files in found.by_role.items()}
    gathered = gather(found, read, data)
    content = [(own.name, _held_out_key(own, data), own.text.digest, own.keep) for own in gathered.values()]
    key = key_of(content, settings, [own.empty for own in gathered.values()])
    if corpus := cache.get(Corpus, key):
        check_corpus(cache, corpus, run, thorough)
    else:
        if cache.damaged:  # The stages below would each stop at the first damaged shard, and so find them one by one.
            check_text(cache, _text_paths(gathered), run)
        held_out = _hold_out(cache, gathered, data, run)
        valid = [own.valid for own in gathered.values() if own.valid]
        barred = Barred.of(cache, held_out.values(), valid, bool(found.parallel))
        vocabulary = store_vocabulary(cache, given) if given and not vocab.extend else cache.get(Vocabulary, key)
        vocabulary = vocabulary or cache.put(key, _learn(cache, gathered, barred, vocab, codes, given, run))
        corpus = cache.put(key, _encode(cache, gathered, held_out, barred, vocabulary, key_of(content), run))
    sources = [
        source_file(role, file, read[role].fingerprints[file.location.name])
        for role, files in found.by_role.items()
        for file in files
    ]
    cache.put(shortcut, Unchanged(key, sources))
    return SourcedCorpus(corpus, sources)


def _learn(
    cache: Cache,
    gathered: Mapping[Key, Gathered],
    barred: Barred,
    vocab: Vocab,
    codes: list[Code] | None,
    extended: Tokenizer | None,
    run: Map,
) -> Vocabulary:
    files = extended.files if extended else None  # A tokenizer does not travel.

    def learn(samples: Any) -> Vocabulary:
        return store_vocabulary(cache, learn_tokenizer(samples, vocab, codes, load_tokenizer(files) if files else None))

    [vocabulary] = run(learn, [draw_samples(cache, gathered, barred, vocab, run)], MapStage("Learning the vocabulary"))
    return vocabulary


def _text_paths(gathered: Mapping[Key, Gathered]) -> list[str]:
    texts = [text for source in gathered.values() for text in (source.text, source.valid) if text]
    return [shard.path for text in texts for shard in text.shards]


def _read_codes(path: str) -> list[Code]:
    if not (codes := parse_codes(read_lines(Location.of(path)), path)):
        raise UserError(f"{path} holds no BPE codes. Each line should be `left right count`.")
    return codes


def _to_hold_out(own: Gathered, data: Data) -> tuple[Text, float]:
    return (own.valid, 1) if own.valid else (own.text, data.held_out_share)


def _held_out_key(own: Gathered, data: Data) -> str:
    text, share = _to_hold_out(own, data)
    return key_of(text.digest, share, data.held_out_bytes, own.order)


def _hold_out(cache: Cache, gathered: Mapping[Key, Gathered], data: Data, run: Map) -> dict[Key, HeldOut]:
    def choose(own: Gathered) -> HeldOut:
        text, share = _to_hold_out(own, data)
        return cache.put(_held_out_key(own, data), hold_out(cache, text, share, data.held_out_bytes, own.order))

    known = {key: cache.get(HeldOut, _held_out_key(own, data)) for key, own in gathered.items()}
    return fill(
        known, gathered.__getitem__, choose, run, MapStage("Holding out validation text", lambda own: own.text.size)
    )


def _encode(
    cache: Cache,
    gathered: Mapping[Key, Gathered],
    held_out: Mapping[Key, HeldOut],
    barred: Barred,
    vocabulary: Vocabulary,
    content: str,
    run: Map,
) -> Corpus:
    items = [(key, shard, own.keep) for key, own in gathered.items() for shard in own.text.shards]
    work = MapStage("Encoding", lambda item: item[1].size)
    shards: dict[Key, list[TokenShard]] = defaultdict(list)
    for key, shard in run(lambda i: (i[0], encode_shard(cache, i[1], vocabulary, barred, i[2])), items, work):
        shards[key].append(shard)
    totals = [(key, own, shards[key], held_out[key]) for key, own in gathered.items()]
    finished = run(lambda item: finish(cache, *item, vocabulary), totals, MapStage("Counting tokens"))
    named = list(zip((own.name for own in gathered.values()), finished, strict=True))
    languages = {name: own for name, own in named if isinstance(own, Language)}
    pairs = {name: own for name, own in named if isinstance(own, Pair)}
    left_out = [name for name, source in named if source is None]
    if not languages:
        raise UserError(f"{nothing_left(left_out)} Add text.")
    digest = key_of(content, [[shard.key for shard in own] for own in shards.values()])
    training_text = {source.name: [shard.path for shard in source.text.shards] for source in gathered.values()}
    corpus = Corpus(digest, vocabulary, languages, pairs, "", _text_paths(gathered), training_text, left_out)
    return replace(corpus, counts_path=write_counts(cache, read_counts(cache, vocabulary.size, *corpus.counts_paths)))


def nothing_left(names: Sequence[str]) -> str:
    return (
        f"No text is left to train {some_of(names)} on: "
        "the lines are invisible characters, held out elsewhere or beyond data.max_bytes."
    )
