"""Whether rows that were written apart may be one dataset, and the manifest that makes them one."""

from collections.abc import Mapping

from batchwire.data.class_names import Names, longest_names, names_in
from batchwire.data.store.manifest import Manifest
from batchwire.errors import SchemaError
from batchwire.fields.meaning import common_meaning, with_common_meanings
from batchwire.fields.table import layout_of
from batchwire.schema import Key, Spec, key_name


def joined(manifests: Mapping[str, Manifest]) -> Manifest:
    """Joins manifests in order, with the first one's settings. Each is under its place, such as "on rank 1"."""
    (here, first), *others = manifests.items()
    specs = dict(first.specs)
    for there, other in others:
        check_specs(here, first.specs, there, other.specs)
        if list(first.specs) != list(other.specs):
            raise SchemaError(f"the keys have one order {here} but another {there}. Write the samples again")
        for key, spec in other.specs.items():
            if layout_of(spec).has_size:
                specs[key] = specs[key].covering(spec.extent or [spec.size])
    specs = with_common_meanings(specs, {place: manifest.specs for place, manifest in manifests.items()})
    names = appended_names({place: names_in(manifest) for place, manifest in manifests.items()})
    parts = [part for one in manifests.values() for part in one.parts]
    version = max(one.version for one in manifests.values())
    return Manifest(specs, parts, names.classes, first.settings, names.by_key, version)


def appended_names(parts: Mapping[str, Names]) -> Names:
    """The class names after an append. Those that the first part lacks say nothing of its labels, and are dropped."""
    first, longest = next(iter(parts.values())), longest_names(parts)
    classes = None if first.classes is None else longest.classes
    return Names(
        classes, {key: names for key, names in longest.by_key.items() if key in first.by_key or names == classes}
    )


def check_specs(here: str, specs: Mapping[Key, Spec], there: str, others: Mapping[Key, Spec]) -> None:
    for key in {**specs, **others}:
        one, other = (layout_of(side[key]).outline if key in side else "missing" for side in (specs, others))
        if one != other:
            fix = "declare the key in fields=" if key in specs and key in others else "open the data with keys="
            raise SchemaError(
                f"{key_name(key)} is {one} {here} but {other} {there}. "
                f"Give every sample the same keys and types, or {fix}"
            )
        common_meaning(key, {here: specs[key].meaning, there: others[key].meaning})
