"""Class names: spelling normalization, pattern matching, and names with a known meaning."""

import fnmatch
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from cellflow.errors import CellflowError

type ClassPatterns = str | Sequence[str]
"""Class names or glob patterns such as `normal_*`, as a sequence or a comma-separated string."""

BETHESDA_CLASSES = frozenset({"NILM", "low-grade", "high-grade", "other"})

# These patterns must match a whole name. A prefix is no evidence: "non-Hodgkin lymphoma",
# "no special type" and "normal-like" are all cancers.
_DISEASE = (
    r"tumou?r(al|ous)?|cancer(ous)?|carcinoma|malignan(t|cy)|neoplas(tic|ia|m)|dysplas(tic|ia)"
    r"|atypi(cal|a)|abnormal(ity)?|disease|lesion(al)?|metastas[ie]s|mitos[ie]s|mitotic"
    r"|intraepithelial lesions?( or malignancy)?"
)
_CELL_TYPE = (
    r"superfici[ae]l|intermediate|parabasal|basal|columnar|squamous|metaplastic|glandular|glands?"
    r"|endocervical|endometrial|epitheli(al|um)|mucosa|stromal?|reactive|lymphocytes?|control|\d+"
)
_NOUN = r"( (cells?|nucle(us|i)|tissue))?"
_NORMAL_NAME = re.compile(
    rf"((normal|benign|healthy)( ({_CELL_TYPE}))*|negative|neg|control|negative control|nilm|wnl"
    rf"|within normal limits|no|0|false|(non ?|not ?|no |negative for )({_DISEASE})){_NOUN}"
)
_BACKGROUND_NAME = re.compile(
    r"(stromal?|lymphocytes?|leu[ck]ocytes?|inflammat(ory|ion)|immune|connective|fibroblasts?"
    rf"|debris|art[ei]facts?|background|junk){_NOUN}"
)
_DISEASE_TERM = re.compile(
    r"abnormal|atypi|dysplas|dyskar|dysker|koilo|carcinom|cancer|tumou?r|malignan|neoplas|oma\b"
    r"|metasta|mito[st]|suspic|positive|[lh]sil|\basc|\bcin|\bscc|(\b|lympho|myelo)blast|leuka?emi"
)


def normalize_spelling(name: str) -> str:
    """Return a key that is equal for names that differ only by case or whitespace."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def select_classes(patterns: ClassPatterns, classes: Iterable[str], option: str) -> set[str]:
    """Return the classes that match `patterns`; raise, naming `option`, if a pattern has none."""
    keys = {name: normalize_spelling(name) for name in classes}
    selected = set()
    for pattern in patterns.split(",") if isinstance(patterns, str) else patterns:
        glob = normalize_spelling(str(pattern))
        matches = {n for n, key in keys.items() if key == glob or fnmatch.fnmatchcase(key, glob)}
        if not matches:
            raise CellflowError(f"{option} names '{pattern}'; the classes are {format_names(keys)}")
        selected |= matches
    return selected


def format_names(names: Iterable[str], max_count: int = 12) -> str:
    """Join the first `max_count` names in sorted order, and count the remainder."""
    names = sorted(names)
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + remainder


def is_normal_name(name: str) -> bool:
    """Return whether the whole name is a known term for the absence of disease.

    >>> [is_normal_name(name) for name in ("NILM", "non-tumour", "non-Hodgkin lymphoma")]
    [True, True, False]
    """
    return bool(_NORMAL_NAME.fullmatch(_split_words(name)))


def find_non_normal_classes(classes: Collection[str]) -> set[str]:
    """Return the classes that are neither normal nor background, or none if no class is normal.

    Background classes, such as stroma, are returned only if nothing else remains.
    """
    non_normal = {name for name in classes if not is_normal_name(name)}
    if len(non_normal) == len(classes):
        return set()
    if set(classes) == BETHESDA_CLASSES:  # its `other` is defined as leukocytes and debris
        return non_normal - {"other"}
    return {name for name in non_normal if not _is_background_name(name)} or non_normal


def find_disease_classes(classes: Iterable[str]) -> set[str]:
    """Return the classes whose names contain a disease term, such as "carcinoma"."""
    candidates = (name for name in classes if not _is_background_name(name))
    return {name for name in candidates if _DISEASE_TERM.search(_split_words(name))}


def infer_positive_classes(class_counts: Mapping[str, int]) -> set[str]:
    """Return the non-normal classes; of two others, the one that names a disease or is rarer."""
    non_normal = find_non_normal_classes(class_counts)
    if non_normal or len(class_counts) != 2:
        return non_normal
    if len(diseases := find_disease_classes(class_counts)) == 1:
        return diseases
    return {min(reversed(list(class_counts)), key=class_counts.__getitem__)}


def _is_background_name(name: str) -> bool:
    return bool(_BACKGROUND_NAME.fullmatch(_split_words(name)))


def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold()))
