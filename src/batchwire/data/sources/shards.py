"""Makes the tables of several files alike, where they differ only in what their values failed to show."""

import contextlib
from collections.abc import Mapping, Sequence

import pyarrow as pa


def harmonised(tables: Sequence[pa.Table], are_text: bool) -> list[pa.Table]:
    """A column of nulls or of empty lists gets the type that it has in the other files.

    The types of tables that `are_text` were only inferred, so there an integer may also become a float, and a file
    gets the columns that it lacks, as nulls. Differences that remain are left for the caller to name.
    """
    if all(table.schema == tables[0].schema for table in tables):
        return list(tables)
    telling: dict[str, list[pa.Schema]] = {}
    for table in tables:
        for field, column in zip(table.schema, table.columns, strict=True):
            if column.null_count < len(column):
                telling.setdefault(field.name, []).append(pa.schema([field.with_nullable(True)]))
    common = {}
    for name, schemas in telling.items():
        with contextlib.suppress(pa.ArrowException):
            common[name] = pa.unify_schemas(schemas, promote_options="permissive" if are_text else "default")[0]
    return [_cast(table, common, are_text) for table in tables]


def _cast(table: pa.Table, common: Mapping[str, pa.Field], are_text: bool) -> pa.Table:
    fields, columns = list(table.schema), table.columns
    for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        field = common.get(name)
        if field is None or field.type == column.type:
            continue
        if column.null_count == len(column):
            fields[index], columns[index] = field, pa.nulls(len(table), field.type)
        elif are_text or _has_null_type(column.type):
            with contextlib.suppress(pa.ArrowException):
                fields[index], columns[index] = field, column.cast(field.type)
    names = set(table.column_names)
    lacking = [field for name, field in common.items() if are_text and name not in names]
    columns += [pa.nulls(len(table), field.type) for field in lacking]
    return pa.table(columns, schema=pa.schema([*fields, *lacking], table.schema.metadata)) if columns else table


def _has_null_type(kind: pa.DataType) -> bool:
    return kind == pa.null() or any(_has_null_type(kind.field(index).type) for index in range(kind.num_fields))
