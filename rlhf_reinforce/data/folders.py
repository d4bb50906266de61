"""The files that a folder or a pattern stands for, and the split that each belongs to."""

import glob
import re
from pathlib import Path

# As in the `datasets` library: the name of a shard under data/, or a word in the name of a file or its folder.
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
_WORDS = {
    "train": "train training",
    "validation": "validation valid val dev",
    "test": "test testing eval evaluation held heldout holdout",
}
_SPLITS = {word: split for split, words in _WORDS.items() for word in words.split()}
# Hidden files, caches, Excel's lock files, and what describes a data set.
_NOT_DATA = re.compile(r"(^|/)(\.|__|~\$|README|LICENSE|(config|dataset_infos?)\.json$)")


def find_files(path: Path) -> dict[Path, str]:
    """Each file's split, in the order of their names. A file that names no split is for training."""
    if path.is_dir():
        root, pattern = path, "**/*"
    else:
        root = next(folder for folder in path.parents if "*" not in str(folder))
        pattern = glob.escape(str(path.relative_to(root))).replace("[*]", "*")
    names = sorted(Path(found).as_posix() for found in glob.glob(pattern, root_dir=root, recursive=True))
    return {root / name: _split_of(name) for name in names if not (_NOT_DATA.search(name) or (root / name).is_dir())}


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def has_card(folder: Path) -> bool:
    """A copy of a hub repository lists its configurations and their files in its README."""
    return (card := folder / "README.md").is_file() and b"\nconfigs:" in card.read_bytes()


def _split_of(name: str) -> str:
    if shard := _SHARD.match(name):
        return shard[1]
    return next((_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS), "train")
