"""Either kind of tokenizer in a Hugging Face folder. What loads from it gives our ids, or nothing loads."""

import shutil
from pathlib import Path
from typing import Any

from xlm_models.config import EncoderConfig, Layout
from xlm_models.huggingface import tokenizer_json
from xlm_models.huggingface.files import Unsupported, read_json, write_json
from xlm_models.tokenizers import Tokenizer, bpe, words
from xlm_models.tokenizers.unigram import UnigramTokenizer

TOKENIZER_CONFIG = "tokenizer_config.json"
FAST = "tokenizer.json"
PLAIN_FILES = ("vocab.json", "merges.txt")
CARRIED_FILES = ("pieces.json", bpe.CODES)
CARRIED_CODE = [Path(__file__).with_name("carried_tokenizer.py"), Path(words.__file__)]
_CARRIED_CLASS = "AllScriptsXLMTokenizer"
_READING_ONLY_FAST = ("PreTrainedTokenizerFast", "TokenizersBackend")
TOKENIZER_FILES = [TOKENIZER_CONFIG, FAST, *PLAIN_FILES, *CARRIED_FILES, bpe.VOCAB]


def save_tokenizer(tokenizer: Tokenizer, config: EncoderConfig, folder: Path) -> None:
    if isinstance(tokenizer, UnigramTokenizer):
        write_json(folder / FAST, tokenizer_json.to_hf_tokenizer(tokenizer))
        settings = tokenizer_json.SETTINGS
    else:
        assert isinstance(tokenizer, bpe.BpeTokenizer)
        settings = _save_bpe(tokenizer, folder, config.layout)
    # XLM would add the embeddings of token types, which are 0 and 1, from its table of words.
    common = {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    write_json(folder / TOKENIZER_CONFIG, settings | common | {"model_max_length": config.max_len}, indent=2)


def read_tokenizer(folder: Path) -> Tokenizer:
    settings = read_json(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).exists() else {}
    if settings.get("tokenizer_class") not in _READING_ONLY_FAST:
        for names in (CARRIED_FILES, PLAIN_FILES):
            if all((folder / name).exists() for name in names):
                return _read_bpe(folder, *names, settings)
        if not (folder / FAST).exists():
            raise Unsupported(f"{folder / FAST} is missing. Save the model and its tokenizer into the same folder.")
    return tokenizer_json.from_hf_tokenizer(read_json(folder / FAST))


def _save_bpe(tokenizer: bpe.BpeTokenizer, folder: Path, layout: Layout) -> dict[str, Any]:
    carried = tokenizer.words.all_scripts
    ids_file, codes_file = CARRIED_FILES if carried else PLAIN_FILES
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
        for path in CARRIED_CODE:
            shutil.copyfile(path, folder / path.name)
        settings["auto_map"] = {"AutoTokenizer": [f"{CARRIED_CODE[0].stem}.{settings['tokenizer_class']}", None]}
    return settings


def _read_bpe(folder: Path, ids_file: str, codes_file: str, settings: dict[str, Any]) -> Tokenizer:
    ids = read_json(folder / ids_file)
    symbols = sorted(ids, key=ids.get)
    if tuple(symbols[: len(bpe.SPECIALS)]) != bpe.SPECIALS or ids[symbols[-1]] != len(ids) - 1:
        raise Unsupported("This model's tokenizer is not a BPE vocabulary with XLM's special tokens.")
    carried = (ids_file, codes_file) == CARRIED_FILES
    return bpe.BpeTokenizer(
        bpe.parse_codes((folder / codes_file).read_text(encoding="utf-8").split("\n"), str(folder / codes_file)),
        [(bpe.piece_of(symbol), 0) for symbol in symbols[len(bpe.SPECIALS) :]],
        {"all_scripts": carried, "lowercase": settings.get("do_lowercase_and_remove_accent", True)},
    )
