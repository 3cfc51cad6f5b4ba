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
    """This wraps a tokenizer that transformers read from `folder`. It raises ValueError if that is no encoder's."""

    def __init__(self, hf_tokenizer: Any, folder: Path) -> None:
        self.hf_tokenizer = hf_tokenizer
        self.size = len(hf_tokenizer)
        # transformers 5 makes up a tokenizer of special tokens alone if the files are missing.
        if self.size <= len(hf_tokenizer.all_special_tokens):
            raise ValueError("its tokenizer has no vocabulary. Save the model and its tokenizer into the same folder.")
        empty_row = hf_tokenizer("")["input_ids"]
        if len(empty_row) != 2:
            raise ValueError("its tokenizer does not open and close a text with special tokens, as an encoder's does.")
        self.has_mask = hf_tokenizer.mask_token_id is not None
        self.ids = SpecialIds(
            bos=empty_row[0],
            pad=hf_tokenizer.pad_token_id,
            eos=empty_row[1],
            unk=hf_tokenizer.unk_token_id,
            mask=hf_tokenizer.mask_token_id if self.has_mask else hf_tokenizer.pad_token_id,
            words=range(self.size),
        )
        self.pair_separators = hf_tokenizer.num_special_tokens_to_add(pair=True) - len(empty_row)
        self.marks_second_text = any(hf_tokenizer("a", "b").get("token_type_ids", ()))
        names = {*TOKENIZER_SETTINGS, *hf_tokenizer.vocab_files_names.values()}
        self.files = {name: (folder / name).read_bytes() for name in sorted(names) if (folder / name).is_file()}

    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        encoded = self.hf_tokenizer(list(lines), add_special_tokens=False, split_special_tokens=True, verbose=False)
        tokens = []
        for row in encoded["input_ids"]:
            tokens += [*row, self.ids.eos]
        return np.array(tokens)

    def encode_part(self, text: str, opens_word: bool = True) -> list[int]:
        text = text.strip()
        if not text:
            return []
        if opens_word:  # It is encoded after another word, since byte-level vocabularies put the space into the piece.
            lead_length = len(self._encode_bare("a"))
            return self._encode_bare(f"a {text}")[lead_length:]
        tokens = self._encode_bare(text)
        is_wide = unicodedata.east_asian_width(text[0]) == "W"  # WordPiece makes a word of each Chinese character.
        if not tokens or is_wide:
            return tokens
        continuation = self.hf_tokenizer.convert_tokens_to_ids(f"##{self.piece(tokens[0])}")
        if continuation in (None, self.ids.unk):
            return tokens
        return [continuation, *tokens[1:]]

    def _encode_bare(self, text: str) -> list[int]:
        return self.encode_stream([text])[:-1].tolist()

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        encode_once = functools.cache(self.encode_part)
        return [encode_once(word) for word in words]

    def encode_masked(self, text: str) -> list[int]:
        """The mask takes the space before it, which a byte-level vocabulary would make a token of."""
        parts = [part.rstrip() for part in text.split(MASK)]
        return super().encode_masked(MASK.join(parts))

    def piece(self, token: int) -> str:
        return self.hf_tokenizer.convert_ids_to_tokens(token)

    def spelling(self, token: int) -> str:
        return self.decode([token]).removeprefix("##").strip()

    def decode(self, tokens: Sequence[int]) -> str:
        return self.hf_tokenizer.decode(tokens)
