"""`batchwire info`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from batchwire.cli import sources, terminal
from batchwire.data.dataset import source_of
from batchwire.data.destination import destination_of
from batchwire.data.remote.location import is_url
from batchwire.data.source import Source
from batchwire.data.store.manifest import MANIFEST, Manifest
from batchwire.dtypes import dtype_name
from batchwire.fields.table import layout_of
from batchwire.schema import Key, Spec, key_name, quote

_CLASSES_SHOWN = 8


def run(arguments: Namespace) -> None:
    source, manifest = source_of(sources.open_sources(arguments)), _manifest(arguments)
    settings = manifest.settings if manifest else {}
    others = {key: names for key, names in source.label_names.items() if names != source.classes}
    facts = {
        "rows": len(source),
        "bytes": source.stored_bytes(),
        "parts": len(manifest.parts) if manifest else None,
        "fingerprint": source.fingerprint(),
        "keys": [
            _entry(key, spec, settings.get(key, {})) | ({"classes": others[key]} if key in others else {})
            for key, spec in source.specs.items()
        ],
        "classes": source.classes,
    }
    if arguments.json:
        print(json.dumps(facts))
    else:
        terminal.print_table(_overview(source, facts))
        print()
        terminal.print_table(
            (key_name(key), str(spec), _details(spec, settings.get(key, {}))) for key, spec in source.specs.items()
        )
    faults = source.known_faults()
    if len(faults):
        terminal.tell(
            f"warning: {terminal.counted(len(faults), 'row')} cannot be read, such as {source.name(faults[0])}"
        )


def _manifest(arguments: Namespace) -> Manifest | None:
    path, *others = arguments.sources
    if others or not (is_url(path) or Path(path, MANIFEST).is_file()):
        return None
    return destination_of(path, sources.storage_options_for(path, arguments)).manifest()


def _entry(key: Key, spec: Spec, settings: dict[str, Any]) -> dict[str, Any]:
    is_tensor = layout_of(spec).is_tensor
    return {
        "key": key,
        "kind": spec.kind,
        "dtype": dtype_name(spec.dtype) if is_tensor else None,
        "shape": spec.shape if is_tensor else None,
        "settings": settings,
    }


def _overview(source: Source, facts: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [("rows", f"{len(source):,}")]
    if facts["bytes"] is not None:
        parts = f" in {terminal.counted(facts['parts'], 'part')}" if facts["parts"] else ""
        lines.append(("size", terminal.in_units(facts["bytes"]) + parts))
    if source.classes is not None:
        more = ", ..." if len(source.classes) > _CLASSES_SHOWN else ""
        lines.append(
            ("classes", f"{len(source.classes):,}: {', '.join(map(quote, source.classes[:_CLASSES_SHOWN]))}{more}")
        )
    return [*lines, ("fingerprint", facts["fingerprint"])]


def _details(spec: Spec, settings: dict[str, Any]) -> str:
    details = [f"{name} {value}" for name, value in settings.items()]
    if spec.extent:
        details.insert(0, "from {}x{} to {}x{}".format(*spec.extent[0], *spec.extent[1]))
    if layout_of(spec).has_lengths:
        details.append(spec.padding)
    details += [f"{value:,} Hz" for name, value in spec.arguments if name == "sample_rate"]
    return ", ".join(details)
