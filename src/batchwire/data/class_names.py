"""The names of classes: which key they belong to, and what is left of them when datasets are joined."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from batchwire.dtypes import carrier, dtype_name
from batchwire.errors import SchemaError
from batchwire.fields.table import field_of, layout_of
from batchwire.schema import Key, Spec, key_name, quote

LABEL = ("label",)


class Labelled(Protocol):
    """A source or a manifest."""

    @property
    def specs(self) -> Mapping[Key, Spec]: ...
    @property
    def classes(self) -> list[str] | None: ...
    @property
    def label_names(self) -> Mapping[Key, list[str]]: ...


class Names(NamedTuple):
    """A dataset's class names. `classes` is what `Dataset.classes` gives, and some data does not say of which key."""

    classes: list[str] | None = None
    by_key: Mapping[Key, list[str]] = {}


class Doubt(NamedTuple):
    """A warning about how a key is read. It is dropped with that key, and `None` stands for any key."""

    key: Key | None
    message: str
    is_about_field: bool = False
    """Whether declaring the key's field settles it."""
    is_about_storing: bool = False
    """Whether it matters only to a write: the batches are right, but a packed dataset would lack something."""


def holds_integers(spec: Spec) -> bool:
    is_number = field_of(spec).holds_labels and carrier(spec.dtype).name == dtype_name(spec.dtype)
    return is_number and carrier(spec.dtype).kind in "iu"


def label_key(specs: Mapping[Key, Spec], names: Names) -> Key | None:
    """The key that `names.classes` is about: "label", one that has those names, or the only one that can be."""
    if LABEL in specs:
        return LABEL
    named = [key for key, classes in names.by_key.items() if classes == names.classes]
    if named:
        return named[0]
    integers = [key for key, spec in specs.items() if holds_integers(spec) and not _is_pixels(spec)]
    return integers[0] if len(integers) == 1 else None


def _is_pixels(spec: Spec) -> bool:
    return layout_of(spec).is_fixed and len(spec.shape) > 1


def names_in(data: Labelled) -> Names:
    """The names that the data records, with its `classes` under their key too if that is known."""
    key = label_key(data.specs, Names(data.classes, data.label_names))
    if data.classes is None or key is None:
        return Names(data.classes, data.label_names)
    return Names(data.classes, {**data.label_names, key: data.classes})


def keyed_names(by_key: Mapping[Key, list[str]], keys: Collection[Key]) -> Names:
    """The names of some keys. The `classes` are those of "label" or, without that key, of the only named one."""
    kept = {key: classes for key, classes in by_key.items() if key in keys}
    only = next(iter(kept.values())) if len(kept) == 1 else None
    return Names(kept.get(LABEL) if LABEL in keys else only, kept)


def longest_classes(named: Mapping[str, list[str] | None], key: Key | None = None) -> list[str] | None:
    """The longest list of names, which the others must be the start of. Labels that have no names take any."""
    known = {place: classes for place, classes in named.items() if classes is not None}
    if not known:
        return None
    here = max(known, key=lambda place: len(known[place]))
    about, argument = ("", "names") if key is None else (f"{key_name(key)}: ", f"{{{key_name(key)}: names}}")
    for there, classes in known.items():
        for label, (one, other) in enumerate(zip(known[here], classes, strict=False)):
            if one != other:
                raise SchemaError(
                    f"{about}label {label} means {quote(one)} {here} but {quote(other)} {there}. "
                    f"To number the labels alike, open the data with classes={argument}"
                )
    return known[here]


def longest_names(parts: Mapping[str, Names]) -> Names:
    """All the names that any part has. Each part is under its place, such as "on rank 1"."""
    classes = longest_classes({place: names.classes for place, names in parts.items()})
    keys = dict.fromkeys(key for names in parts.values() for key in names.by_key)
    by_key = {key: longest_classes({place: part.by_key.get(key) for place, part in parts.items()}, key) for key in keys}
    return Names(classes, {key: found for key, found in by_key.items() if found is not None})


def shared_names(parts: Mapping[str, Names], strict: bool) -> tuple[Names, list[Doubt]]:
    """The names that hold for the labels of all parts.

    Without `strict`, as for a `ConcatDataset`, names that contradict each other are only a doubt, and a part that has
    none is ordinary.
    """
    try:
        longest = longest_names({f"in {title}": names for title, names in parts.items()})
    except SchemaError as error:
        if strict:
            raise
        fix = "If the labels are right as they are, give the ConcatDataset a `classes` attribute that names them"
        return Names(), [Doubt(None, f"{error}. {fix}")]
    doubts, classes, by_key = [], longest.classes, {}
    bare = [title for title, names in parts.items() if names.classes is None]
    if classes is not None and bare:
        classes = None
        doubts.append(Doubt(None, _unnamed(bare[0], "", "names"), is_about_storing=not strict))
    for key, found in longest.by_key.items():
        bare = [title for title, names in parts.items() if key not in names.by_key]
        if not bare:
            by_key[key] = found
        elif found != longest.classes:
            message = _unnamed(bare[0], f" for {key_name(key)}", f"{{{key_name(key)}: names}}")
            doubts.append(Doubt(key, message, is_about_storing=not strict))
    return Names(classes, by_key), doubts


def _unnamed(title: str, about: str, argument: str) -> str:
    return (
        f"{title} has no class names{about}, so nothing shows that its labels mean what the others do, and the joined "
        f"dataset has none. If they do, open it with classes={argument}"
    )
