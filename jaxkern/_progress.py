"""The progress bar of long eager runs."""

from tqdm.auto import tqdm


def progress_bar(name: str, total: int, progress: bool | None) -> tqdm:
    """With `progress=None`, it appears after two seconds, in a terminal or a notebook only."""
    if progress is None:
        return tqdm(desc=name, total=total, delay=2, disable=None, leave=False)
    return tqdm(desc=name, total=total, disable=not progress, leave=False)
