"""Any transformers tokenizer, with the interface of ours."""

import functools
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xlm_models.huggingface.model_files import TOKENIZER_SETTINGS
from xlm_models.tokenizers import MASK, SpecialIds, Tokenizer


class ForeignTokenizer(Tokenizer):
    """`folder` holds the files that transformers read it from. Raises ValueError if it is no encoder's tokenizer."""

    def __init__(self, theirs: Any, folder: Path) -> None:
        self.theirs = theirs
        self.size = len(theirs)
        if self.size <= len(theirs.all_special_tokens):  # transformers 5 makes up such a one if the files are missing.
            raise ValueError("its tokenizer has no vocabulary. Save the model and its tokenizer into the same folder.")
        if len(ends := theirs("")["input_ids"]) != 2:
            raise ValueError("its tokenizer does not open and close a text with special tokens, as an encoder's does.")
        self.has_mask = theirs.mask_token_id is not None
        mask = theirs.mask_token_id if self.has_mask else theirs.pad_token_id
        self.ids = SpecialIds(ends[0], theirs.pad_token_id, ends[1], theirs.unk_token_id, mask, range(self.size))
        self.pair_separators = theirs.num_special_tokens_to_add(pair=True) - 2
        self.marks_second_text = any(theirs("a", "b").get("token_type_ids", ()))
        names = {*TOKENIZER_SETTINGS, *theirs.vocab_files_names.values()}
        self.files = {name: (folder / name).read_bytes() for name in sorted(names) if (folder / name).is_file()}

    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        rows = self.theirs(list(lines), add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        return np.array([token for row in rows for token in (*row, self.ids.eos)])

    def encode_part(self, text: str, opens_word: bool = True) -> list[int]:
        """After another word if it opens one, since byte-level vocabularies put the space into the piece."""
        if not (text := text.strip()):
            return []
        if opens_word:
            return self.encode_stream([f"a {text}"])[len(self.encode_stream(["a"])) - 1 : -1].tolist()
        tokens = self.encode_stream([text])[:-1].tolist()
        if not tokens or unicodedata.east_asian_width(text[0]) == "W":
            return tokens
        inside = self.theirs.convert_tokens_to_ids(f"##{self.piece(tokens[0])}")
        return tokens if inside in (None, self.ids.unk) else [inside, *tokens[1:]]

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        return list(map(functools.cache(self.encode_part), words))

    def encode_masked(self, text: str) -> list[int]:
        """The mask takes the space before it, which a byte-level vocabulary would make a token of."""
        return super().encode_masked(MASK.join(part.rstrip() for part in text.split(MASK)))

    def piece(self, token: int) -> str:
        return self.theirs.convert_ids_to_tokens(token)

    def spelling(self, token: int) -> str:
        return self.decode([token]).removeprefix("##").strip()

    def decode(self, tokens: Sequence[int]) -> str:
        return self.theirs.decode(tokens)
