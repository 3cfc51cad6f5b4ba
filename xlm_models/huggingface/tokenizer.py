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
        for ids_file, codes_file in (CARRIED_FILES, PLAIN_FILES):
            if (folder / ids_file).exists() and (folder / codes_file).exists():
                return _read_bpe(folder, ids_file, codes_file, settings)
        if not (folder / FAST).exists():
            raise Unsupported(f"{folder / FAST} is missing. Save the model and its tokenizer into the same folder.")
    return tokenizer_json.from_hf_tokenizer(read_json(folder / FAST))


def _save_bpe(tokenizer: bpe.BpeTokenizer, folder: Path, layout: Layout) -> dict[str, Any]:
    """Write the files that transformers reads and those that fastBPE reads. Return the tokenizer's settings."""
    is_carried = tokenizer.words.all_scripts
    ids_file, codes_file = CARRIED_FILES if is_carried else PLAIN_FILES
    tokenizer_class = _CARRIED_CLASS if is_carried else "XLMTokenizer"

    ordinary_pieces = tokenizer.pieces[len(bpe.SPECIALS) :]
    symbols = [*bpe.SPECIALS, *map(bpe.symbol_of, ordinary_pieces)]
    write_json(folder / ids_file, {symbol: token for token, symbol in enumerate(symbols)})
    (folder / codes_file).write_bytes(tokenizer.files[bpe.CODES])
    for name in (bpe.CODES, bpe.VOCAB):
        (folder / name).write_bytes(tokenizer.files[name])

    settings: dict[str, Any] = {
        "tokenizer_class": tokenizer_class,
        "do_lowercase_and_remove_accent": tokenizer.words.lowercase,
        "bos_token": "</s>",  # transformers would open a row with <s>.
        "cls_token": "</s>",
        "sep_token": "</s>",
    }
    # Beside these two layouts, AutoTokenizer of transformers 5 heeds the class only if there is an auto_map.
    if is_carried or layout in ("modern", "xlm-r-xl"):
        for path in CARRIED_CODE:
            shutil.copyfile(path, folder / path.name)
        settings["auto_map"] = {"AutoTokenizer": [f"{CARRIED_CODE[0].stem}.{tokenizer_class}", None]}
    return settings


def _read_bpe(folder: Path, ids_file: str, codes_file: str, settings: dict[str, Any]) -> Tokenizer:
    ids = read_json(folder / ids_file)
    symbols = sorted(ids, key=ids.get)
    has_xlm_specials = tuple(symbols[: len(bpe.SPECIALS)]) == bpe.SPECIALS
    if not has_xlm_specials or max(ids.values()) != len(ids) - 1:
        raise Unsupported("This model's tokenizer is not a BPE vocabulary with XLM's special tokens.")
    code_lines = (folder / codes_file).read_text(encoding="utf-8").split("\n")
    codes = bpe.parse_codes(code_lines, str(folder / codes_file))
    pieces = [(bpe.piece_of(symbol), 0) for symbol in symbols[len(bpe.SPECIALS) :]]
    word_settings = {
        "all_scripts": (ids_file, codes_file) == CARRIED_FILES,
        "lowercase": settings.get("do_lowercase_and_remove_accent", True),
    }
    return bpe.BpeTokenizer(codes, pieces, word_settings)
