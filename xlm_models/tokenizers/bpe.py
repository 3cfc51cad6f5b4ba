"""A fastBPE vocabulary under XLM's ids: <s> 0, </s> 1, <pad> 2, <unk> 3, ten specials, then pieces by falling count.

Codes write `</w>` on a symbol that ends a word. Pieces write `@@` on one that does not.
"""

import importlib.util
import json
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

import numpy as np

from xlm_models.errors import UserError
from xlm_models.tokenizers import SpecialIds, Tokenizer
from xlm_models.tokenizers.chunks import LINE_END, Chunks
from xlm_models.tokenizers.merges import CONTINUED, WORD_END, splitter
from xlm_models.tokenizers.words import Words

CODES, VOCAB, WORDS = "codes", "vocab", "words.json"
SPECIALS = ("<s>", "</s>", "<pad>", "<unk>", *(f"<special{number}>" for number in range(10)))
WORD_PACKAGES = ("sacremoses", "rjieba", "pythainlp")  # All that a trained model needs.
PACKAGES = ("fastBPE", *WORD_PACKAGES, "tokenizers")  # What learning a vocabulary and encoding a corpus need.
_MOST_CACHED_CHUNKS, _LINES_AT_ONCE = 1 << 20, 20_000

Code = tuple[str, str, int]


def require_packages(packages: Sequence[str] = PACKAGES) -> None:
    """Raise, with the command that installs them, if any of these packages is missing."""
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    if not missing:
        return
    pip = f"{sys.executable} -m pip install"
    wheels = " ".join(name for name in packages if name != "fastBPE")
    advice = f"Run: {pip} {wheels}"
    if "fastBPE" in missing:
        build = f"{pip} --no-build-isolation fastbpe"
        advice = f"With a C++ compiler at hand, run: {pip} cython setuptools wheel {wheels} && {build}"
    raise UserError(f"A BPE vocabulary needs the `xlm` extra, and {missing[0]} is missing. {advice}")


def piece_of(symbol: str) -> str:
    return symbol.removesuffix(WORD_END) if symbol.endswith(WORD_END) else symbol + CONTINUED


def symbol_of(piece: str) -> str:
    return piece.removesuffix(CONTINUED) if piece.endswith(CONTINUED) and piece != CONTINUED else piece + WORD_END


def parse_codes(lines: Iterable[str], name: str) -> list[Code]:
    """fastBPE ends the whole process on a bad file, so nothing reaches it unchecked. The counts may be left out."""
    codes: list[Code] = []
    line_of: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        fields = line.replace("\t", " ").split(" ")
        fields = [field for field in fields if field]
        if not fields or (number == 1 and line.startswith("#version")):
            continue
        left, right, count = [*fields, "0", "0"][:3]
        if len(fields) not in (2, 3) or not count.isdecimal() or "\0" in line:
            raise UserError(f"{name}, line {number:,}, is not a BPE code. Each line should be `left right count`.")
        if left + right in line_of:
            raise UserError(
                f"{name}, line {number:,}, makes {left + right}, as line {line_of[left + right]:,} does. "
                "fastBPE takes each merge once: delete the later line."
            )
        line_of[left + right] = number
        codes.append((left, right, int(count)))
    return codes


def parse_vocab(lines: Iterable[str], name: str) -> list[tuple[str, int]]:
    pieces = []
    for number, line in enumerate(lines, 1):
        piece, _, count = line.rpartition(" ")
        if line and (not piece or " " in piece or not count.isdecimal()):
            raise UserError(f"{name}, line {number:,}, is not a vocabulary entry. Each line should be `token count`.")
        pieces += [(piece, int(count))] if line else []
    return pieces


class BpeTokenizer(Tokenizer):
    kind = "bpe"

    def __init__(self, codes: Sequence[Code], pieces: Sequence[tuple[str, int]], words: Mapping[str, bool]) -> None:
        """`words` has the arguments of `Words`."""
        require_packages(WORD_PACKAGES)
        self.codes, self.words = codes, Words(**words)
        self.files = {
            CODES: "".join(f"{left} {right} {count}\n" for left, right, count in codes).encode(),
            VOCAB: "".join(f"{piece} {count}\n" for piece, count in pieces).encode(),
            WORDS: json.dumps({"all_scripts": self.words.all_scripts, "lowercase": self.words.lowercase}).encode(),
        }
        self.pieces = [*SPECIALS, *(piece for piece, _ in pieces)]
        self.size = len(self.pieces)
        self.ids = SpecialIds.xlm(self.size)
        self._id_of = {self.pieces[token]: token for token in reversed(self.ids.words)}
        self._chunks = Chunks(self.words)
        self._split = splitter([(left, right) for left, right, _ in codes])
        self._chunk_ids: dict[str, bytes] = {}
        self._word_ids: dict[str, bytes] = {}

    @classmethod
    def read(cls, files: Mapping[str, bytes]) -> "BpeTokenizer":
        codes, vocab = (files[name].decode().split("\n") for name in (CODES, VOCAB))
        return cls(parse_codes(codes, CODES), parse_vocab(vocab, VOCAB), json.loads(files[WORDS]))

    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        parts = (self._encode(lines[start : start + _LINES_AT_ONCE]) for start in range(0, len(lines), _LINES_AT_ONCE))
        return np.frombuffer(b"".join(parts), np.int32)

    def _encode(self, lines: Sequence[str]) -> bytes:
        if not 0 < len(self._chunk_ids) < _MOST_CACHED_CHUNKS:
            self._chunk_ids, self._word_ids = {LINE_END: array("i", [self.ids.eos]).tobytes()}, {}
        chunks, chunk_ids, word_ids = self._chunks.cut(lines), self._chunk_ids, self._word_ids
        new = self._chunks.words_of(set(chunks).difference(chunk_ids))
        words = list(set(" ".join(new.values()).split()).difference(word_ids))
        for word, pieces in zip(words, self._split(words), strict=True):
            word_ids[word] = array("i", map(self._id_of.get, pieces.split(), repeat(self.ids.unk))).tobytes()
        for chunk, own in new.items():
            chunk_ids[chunk] = b"".join(map(word_ids.__getitem__, own.split()))
        return b"".join(map(chunk_ids.__getitem__, chunks))

    def piece(self, token: int) -> str:
        return self.pieces[token]

    def spelling(self, token: int) -> str:
        return self.pieces[token].removesuffix(CONTINUED)

    def decode(self, tokens: Sequence[int]) -> str:
        symbols = (symbol_of(self.pieces[token]) for token in tokens if token not in (self.ids.eos, self.ids.pad))
        return "".join(symbols).replace(WORD_END, " ").strip(" ")

    def prose(self, tokens: Sequence[int]) -> str:
        from sacremoses import MosesDetokenizer

        return MosesDetokenizer().detokenize(self.decode(tokens).split(" "), unescape=False)
