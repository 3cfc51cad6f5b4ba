"""Either kind of tokenizer in a Hugging Face folder. What loads from it gives our ids, or nothing loads."""

import shutil
from pathlib import Path
from typing import Any

from xlm_models.config import EncoderConfig, Layout
from xlm_models.errors import UserError
from xlm_models.huggingface import unigram
from xlm_models.huggingface.files import read_json, write_json
from xlm_models.tokenizers import Tokenizer, bpe, words
from xlm_models.tokenizers.unigram import UnigramTokenizer

_CONFIG, _FAST = "tokenizer_config.json", "tokenizer.json"
_PLAIN, _CARRIED = ("vocab.json", "merges.txt"), ("pieces.json", bpe.CODES)
_CODE = [Path(__file__).with_name("carried_tokenizer.py"), Path(words.__file__)]
_CARRIED_CLASS = "AllScriptsXLMTokenizer"
TOKENIZER_FILES = [_CONFIG, _FAST, *_PLAIN, *_CARRIED, bpe.VOCAB]


def save_tokenizer(tokenizer: Tokenizer, config: EncoderConfig, folder: Path) -> None:
    for name in [*TOKENIZER_FILES, *(path.name for path in _CODE)]:  # Those of a model that was here before.
        (folder / name).unlink(missing_ok=True)
    if isinstance(tokenizer, UnigramTokenizer):
        write_json(folder / _FAST, unigram.to_hf_tokenizer(tokenizer))
        settings = unigram.SETTINGS
    else:
        assert isinstance(tokenizer, bpe.BpeTokenizer)
        settings = _save_bpe(tokenizer, folder, config.layout)
    # XLM would add the embeddings of token types, which are 0 and 1, from its table of words.
    common = {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    write_json(folder / _CONFIG, settings | common | {"model_max_length": config.max_len}, indent=2)


def read_tokenizer(folder: Path) -> Tokenizer:
    for names in (_CARRIED, _PLAIN):
        if all((folder / name).exists() for name in names):
            return _read_bpe(folder, *names)
    return unigram.from_hf_tokenizer(read_json(folder / _FAST))


def _save_bpe(tokenizer: bpe.BpeTokenizer, folder: Path, layout: Layout) -> dict[str, Any]:
    carried = tokenizer.words.all_scripts
    ids_file, codes_file = _CARRIED if carried else _PLAIN
    symbols = [*bpe.SPECIALS, *map(bpe.symbol_of, tokenizer.pieces[len(bpe.SPECIALS) :])]
    write_json(folder / ids_file, {symbol: token for token, symbol in enumerate(symbols)})
    for name, ours in [(codes_file, bpe.CODES), (bpe.CODES, bpe.CODES), (bpe.VOCAB, bpe.VOCAB)]:
        (folder / name).write_bytes(tokenizer.files[ours])
    settings: dict[str, Any] = {
        "tokenizer_class": _CARRIED_CLASS if carried else "XLMTokenizer",
        "do_lowercase_and_remove_accent": tokenizer.words.lowercase,
        **dict.fromkeys(["bos_token", "cls_token", "sep_token"], "</s>"),  # transformers would open a row with <s>.
    }
    # Beside these two layouts, AutoTokenizer of transformers 5 heeds the class only if there is an auto_map.
    if carried or layout in ("modern", "xlm-r-xl"):
        for path in _CODE:
            shutil.copyfile(path, folder / path.name)
        settings["auto_map"] = {"AutoTokenizer": [f"{_CODE[0].stem}.{settings['tokenizer_class']}", None]}
    return settings


def _read_bpe(folder: Path, ids_file: str, codes_file: str) -> Tokenizer:
    ids = read_json(folder / ids_file)
    symbols = sorted(ids, key=ids.get)
    if tuple(symbols[: len(bpe.SPECIALS)]) != bpe.SPECIALS or ids[symbols[-1]] != len(ids) - 1:
        raise UserError("This model's tokenizer is not a BPE vocabulary with XLM's special tokens.")
    settings = read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}
    carried = (ids_file, codes_file) == _CARRIED
    return bpe.BpeTokenizer(
        bpe.parse_codes((folder / codes_file).read_text(encoding="utf-8").split("\n"), str(folder / codes_file)),
        [(bpe.piece_of(symbol), 0) for symbol in symbols[len(bpe.SPECIALS) :]],
        {"all_scripts": carried, "lowercase": settings.get("do_lowercase_and_remove_accent", True)},
    )
