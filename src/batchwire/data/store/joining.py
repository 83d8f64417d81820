"""Whether rows that were written apart may be one dataset, and the manifest that makes them one."""

from collections.abc import Mapping

from batchwire.data.store.manifest import Manifest
from batchwire.errors import SchemaError
from batchwire.schema import Key, Spec, key_name, quote


def joined(manifests: Mapping[str, Manifest]) -> Manifest:
    """Their parts, in order. Each goes by its place, such as "on rank 1". The first one's settings are kept."""
    (here, first), *others = manifests.items()
    specs = dict(first.specs)
    for there, other in others:
        check_specs(here, first.specs, there, other.specs)
        if list(first.specs) != list(other.specs):
            raise SchemaError(f"the keys have one order {here} but another {there}. Write the samples again")
        for key, spec in other.specs.items():
            if spec.is_picture:
                specs[key] = specs[key].covering(spec.extent or [spec.size])
    classes = joined_classes({place: manifest.classes for place, manifest in manifests.items()})
    if first.classes is None:  # Names that come later say nothing of the labels that are there.
        classes = None
    return Manifest(specs, [part for one in manifests.values() for part in one.parts], classes, first.settings)


def check_specs(here: str, specs: Mapping[Key, Spec], there: str, others: Mapping[Key, Spec]) -> None:
    for key in {**specs, **others}:
        one, other = (own[key].outline if key in own else "missing" for own in (specs, others))
        if one != other:
            raise SchemaError(
                f"{key_name(key)} is {one} {here} but {other} {there}. "
                "Give every sample the same keys and types, or declare the key in fields="
            )


def joined_classes(named: Mapping[str, list[str] | None]) -> list[str] | None:
    """Labels keep their meaning if one list of names only adds to the end of another. Bare labels take any names."""
    known = {place: classes for place, classes in named.items() if classes is not None}
    if not known:
        return None
    here = max(known, key=lambda place: len(known[place]))
    for there, classes in known.items():
        for label, (one, other) in enumerate(zip(known[here], classes, strict=False)):
            if one != other:
                raise SchemaError(
                    f"label {label} means {quote(one)} {here} but {quote(other)} {there}. Give both the same "
                    "classes; an image folder may have an empty subfolder for a class that it lacks"
                )
    return known[here]
