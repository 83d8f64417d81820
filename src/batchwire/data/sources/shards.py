"""Makes the tables of several files alike, where they differ only in what their values failed to show."""

import contextlib
from collections.abc import Sequence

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
    common = []
    for schemas in telling.values():
        with contextlib.suppress(pa.ArrowException):
            common += pa.unify_schemas(schemas, promote_options="permissive" if are_text else "default")
    return [_cast(table, common, are_text) for table in tables]


def _cast(table: pa.Table, fields: Sequence[pa.Field], are_text: bool) -> pa.Table:
    for field in fields:
        index = table.schema.get_field_index(field.name)
        if index < 0:
            table = table.append_column(field, pa.nulls(len(table), field.type)) if are_text else table
        elif table[index].type != field.type and table[index].null_count == len(table):
            table = table.set_column(index, field, pa.nulls(len(table), field.type))
        elif table[index].type != field.type and (are_text or _has_null_type(table[index].type)):
            with contextlib.suppress(pa.ArrowException):
                table = table.set_column(index, field, table[index].cast(field.type))
    return table


def _has_null_type(kind: pa.DataType) -> bool:
    return kind == pa.null() or any(_has_null_type(kind.field(index).type) for index in range(kind.num_fields))
