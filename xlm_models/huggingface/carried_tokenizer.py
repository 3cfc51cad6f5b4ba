"""XLMTokenizer with the words that this model was trained on. An export carries this file; we never import it."""

from pathlib import Path
from typing import Any, ClassVar

from transformers import XLMTokenizer

from .words import Words  # type: ignore[import-not-found, unused-ignore]


class AllScriptsXLMTokenizer(XLMTokenizer):
    # Under other names than XLMTokenizer's, so that it fails on this folder instead of giving wrong ids.
    vocab_files_names: ClassVar[dict[str, str]] = {"vocab_file": "pieces.json", "merges_file": "codes"}  # type: ignore[misc]

    def __init__(self, vocab_file: str, merges_file: str, **settings: Any) -> None:
        self._words = Words(all_scripts=True)
        super().__init__(vocab_file, merges_file, **settings)

    def _tokenize(self, text: str, *_: Any, **__: Any) -> list[str]:
        return [piece for word in self._words(text) for piece in self.bpe(word).split(" ")]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_words": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_words": Words(all_scripts=True)})

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> Any:
        saved = map(Path, super().save_vocabulary(save_directory, filename_prefix))
        renamed = []
        for path, name in zip(saved, self.vocab_files_names.values(), strict=True):
            target = path.with_name(name)
            path.replace(target)
            renamed.append(str(target))
        return tuple(renamed)
