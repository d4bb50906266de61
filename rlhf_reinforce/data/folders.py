"""The files that a folder or a pattern stands for, and the split that each belongs to."""

import glob
import re
from pathlib import Path

# As in the `datasets` library: a word of the file's name or folder, or the name of a shard under data/.
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
_WORDS = {
    "train": "train training",
    "validation": "validation valid val dev",
    "test": "test testing eval evaluation held heldout holdout",
}
_SPLITS = {word: split for split, words in _WORDS.items() for word in words.split()}
# Hidden files, caches, Excel's lock files, and what describes a data set.
_NOT_DATA = re.compile(r"(^|/)(\.|__|~\$|README|LICENSE|(config|dataset_infos?)\.json$)")


def files_by_split(path: Path) -> dict[str, list[Path]]:
    """In the order of their names. A file that names no split is for training."""
    if path.is_dir():
        root, pattern = path, "**/*"
    else:
        root = next(folder for folder in path.parents if "*" not in str(folder))
        pattern = glob.escape(str(path.relative_to(root))).replace("[*]", "*")
    splits: dict[str, list[Path]] = {}
    for name in sorted(Path(found).as_posix() for found in glob.glob(pattern, root_dir=root, recursive=True)):
        if not _NOT_DATA.search(name) and not (root / name).is_dir():
            splits.setdefault(_split_of(name), []).append(root / name)
    return splits


def _split_of(name: str) -> str:
    if shard := _SHARD.match(name):
        return shard[1]
    return next((_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS), "train")
