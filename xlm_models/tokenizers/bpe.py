"""A fastBPE vocabulary under XLM's ids: <s> 0, </s> 1, <pad> 2, <unk> 3, ten specials, then pieces by falling count.

Codes write `</w>` on a symbol that ends a word. Pieces write `@@` on one that does not.
"""

import importlib.util
import json
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat

import numpy as np

from xlm_models.errors import UserError
from xlm_models.tokenizers import SpecialIds, Tokenizer
from xlm_models.tokenizers.chunks import LINE_END, Chunks
from xlm_models.tokenizers.merges import CONTINUED, WORD_END, splitter
from xlm_models.tokenizers.words import Words

CODES = "codes"
VOCAB = "vocab"
WORDS = "words.json"
SPECIALS = ("<s>", "</s>", "<pad>", "<unk>", *(f"<special{number}>" for number in range(10)))
WORD_PACKAGES = ("sacremoses", "rjieba", "pythainlp")  # All that a trained model needs.
PACKAGES = ("fastBPE", *WORD_PACKAGES, "tokenizers")  # What learning a vocabulary and encoding a corpus need.
_MOST_CACHED_CHUNKS = 1 << 20
_LINES_AT_ONCE = 20_000

Code = tuple[str, str, int]  # A merge: its left symbol, its right symbol, and how often it was applied.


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
    """Turn a symbol of the codes into a piece of the vocabulary: "lo" into "lo@@", and "w</w>" into "w"."""
    if symbol.endswith(WORD_END):
        return symbol.removesuffix(WORD_END)
    return symbol + CONTINUED


def symbol_of(piece: str) -> str:
    """Turn a piece of the vocabulary into a symbol of the codes: "lo@@" into "lo", and "w" into "w</w>"."""
    if piece.endswith(CONTINUED) and piece != CONTINUED:
        return piece.removesuffix(CONTINUED)
    return piece + WORD_END


def in_blocks(lines: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield the lines in blocks, which bounds the memory that their chunks take."""
    for start in range(0, len(lines), _LINES_AT_ONCE):
        yield lines[start : start + _LINES_AT_ONCE]


def parse_codes(lines: Iterable[str], name: str) -> list[Code]:
    """Parse and check the lines of a `codes` file, in which the counts may be left out.

    fastBPE ends the whole process on a bad file, so nothing may reach it unchecked.
    """
    codes: list[Code] = []
    line_of_merge: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        fields = [field for field in line.replace("\t", " ").split(" ") if field]
        is_header = number == 1 and line.startswith("#version")
        if not fields or is_header:
            continue
        if len(fields) == 2:
            fields.append("0")
        is_code = len(fields) == 3 and fields[2].isdecimal() and "\0" not in line
        if not is_code:
            raise UserError(f"{name}, line {number:,}, is not a BPE code. Each line should be `left right count`.")
        left, right, count = fields
        merged = left + right
        if merged in line_of_merge:
            raise UserError(
                f"{name}, line {number:,}, makes {merged}, as line {line_of_merge[merged]:,} does. "
                "fastBPE takes each merge once: delete the later line."
            )
        line_of_merge[merged] = number
        codes.append((left, right, int(count)))
    return codes


def parse_vocab(lines: Iterable[str], name: str) -> list[tuple[str, int]]:
    pieces = []
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        piece, _, count = line.rpartition(" ")
        if not piece or " " in piece or not count.isdecimal():
            raise UserError(f"{name}, line {number:,}, is not a vocabulary entry. Each line should be `token count`.")
        pieces.append((piece, int(count)))
    return pieces


class BpeTokenizer(Tokenizer):
    kind = "bpe"

    def __init__(self, codes: Sequence[Code], pieces: Sequence[tuple[str, int]], words: Mapping[str, bool]) -> None:
        """`words` has the arguments of `Words`."""
        require_packages(WORD_PACKAGES)
        self.codes = codes
        self.words = Words(**words)
        self.word_settings = {"all_scripts": self.words.all_scripts, "lowercase": self.words.lowercase}
        self.files = {
            CODES: "".join(f"{left} {right} {count}\n" for left, right, count in codes).encode(),
            VOCAB: "".join(f"{piece} {count}\n" for piece, count in pieces).encode(),
            WORDS: json.dumps(self.word_settings).encode(),
        }
        self.pieces = [*SPECIALS, *(piece for piece, _ in pieces)]
        self.size = len(self.pieces)
        self.ids = SpecialIds.xlm(self.size)
        # In reverse, so that a piece that is listed twice has its first id.
        self._id_of = {self.pieces[token]: token for token in reversed(self.ids.words)}
        self._chunks = Chunks(self.words)
        self._split = splitter([(left, right) for left, right, _ in codes])
        # These caches hold ids as the bytes of int32s, which are quick to join.
        self._chunk_ids: dict[str, bytes] = {}
        self._word_ids: dict[str, bytes] = {}
        self._reset_caches()

    @classmethod
    def read(cls, files: Mapping[str, bytes]) -> "BpeTokenizer":
        codes = parse_codes(files[CODES].decode().split("\n"), CODES)
        pieces = parse_vocab(files[VOCAB].decode().split("\n"), VOCAB)
        return cls(codes, pieces, json.loads(files[WORDS]))

    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        return np.frombuffer(b"".join(map(self._encode, in_blocks(lines))), np.int32)

    def _encode(self, lines: Sequence[str]) -> bytes:
        """Encode a block of lines. Only the chunks and the words that are not cached yet cost any work."""
        if len(self._chunk_ids) >= _MOST_CACHED_CHUNKS:
            self._reset_caches()
        chunk_ids = self._chunk_ids
        word_ids = self._word_ids
        chunks = self._chunks.cut(lines)
        words_of_new_chunks = self._chunks.words_of(set(chunks).difference(chunk_ids))
        words = set(" ".join(words_of_new_chunks.values()).split())
        new_words = list(words.difference(word_ids))
        # These loops are where the time goes, and `map` keeps their inner part in C.
        for word, pieces in zip(new_words, self._split(new_words), strict=True):
            tokens = map(self._id_of.get, pieces.split(), repeat(self.ids.unk))
            word_ids[word] = array("i", tokens).tobytes()
        for chunk, chunk_words in words_of_new_chunks.items():
            chunk_ids[chunk] = b"".join(map(word_ids.__getitem__, chunk_words.split()))
        return b"".join(map(chunk_ids.__getitem__, chunks))

    def _reset_caches(self) -> None:
        self._chunk_ids = {LINE_END: array("i", [self.ids.eos]).tobytes()}
        self._word_ids = {}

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
