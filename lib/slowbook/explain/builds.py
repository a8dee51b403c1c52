"""Find what differs between the variants' builds of torch."""

from collections.abc import Mapping, Sequence

import pandas as pd

from slowbook.explain import wording

_NAMES = {"onednn": "oneDNN", "cudnn": "cuDNN", "cuda": "CUDA", "python": "Python"}
_NAMES |= {"numpy": "NumPy", "blas": "the BLAS", "mkl": "MKL", "simd": "the SIMD level"}


def table(builds: pd.DataFrame, labels: Sequence[str]) -> pd.DataFrame:
    """Return a table of library versions and settings, with a column for each named variant."""
    known = builds.set_index("arm").loc[list(labels)].dropna(axis="columns", how="all")
    return known.astype(object).fillna("none").map(wording.yes_or_no).astype(str).T


def differences(builds: pd.DataFrame, labels: Sequence[str]) -> dict[str, list[str]]:
    """Return the library versions and settings that differ between variants, with their values.

    The version of torch itself is left out.
    """
    facts = table(builds, labels).drop(index="torch", errors="ignore")
    return {str(name): list(values) for name, values in facts.iterrows() if values.nunique() > 1}


def in_words(changes: Mapping[str, Sequence[str]]) -> str:
    """Describe how two builds of torch differ, as in "cuDNN went from 8902 to 90100"."""
    phrases = [f"{_NAMES.get(n, n)} went from {v[0]} to {v[-1]}" for n, v in changes.items()]
    return (
        wording.listed(phrases) or "nothing that we record changed in the build, apart from torch"
    )
