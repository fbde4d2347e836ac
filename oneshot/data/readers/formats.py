"""The supported file formats, and `read_table`, which reads any source into a `Table`.

To add a format, add one `TableFormat` to `TABLE_FORMATS`. It then works for triples, labels, queries and
candidates, and in dataset directories.

Listing datasets needs only the file extensions, so the parsers, which import pandas, are imported lazily.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from oneshot.data.readers.compression import ZIP_SIGNATURE, open_decompressed, strip_compression_extension
from oneshot.data.readers.name_lookup import NameLookup, ParseHints
from oneshot.data.readers.text_stream import InputFile
from oneshot.errors import OneshotError
from oneshot.files import expand_path
from oneshot.formatting import suggest_names

if TYPE_CHECKING:
    from oneshot.data.readers.table import Table

_NTRIPLES_STATEMENT = re.compile(r"(<[^>]*>|_:\S+)[ \t]*<[^>]*>[ \t]*(<|\"|_:).*\.[ \t]*(#.*)?")
_MAX_MATCHED_LENGTH = 2000  # Bounds the backtracking of `_NTRIPLES_STATEMENT` on a long line.
_TURTLE_DIRECTIVE = re.compile(r"(@prefix\s|@base\s|prefix |base )\s*(\S*:\s*)?<[^>]*>", re.IGNORECASE)
_JSON_START = re.compile(r'(\[\s*)*(\{\s*"[^"\n]*"\s*:|\[\s*"[^"\n]*"\s*,)')
_XML_START = re.compile(r"<\?xml|<!doctype|<!--\s|<\w+(:\w+)?\s+xmlns", re.IGNORECASE)
_RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class TableFormat:
    """A file format. A file's content determines its format. The extension only selects among text formats.

    Attributes:
        name: The name of the format, which becomes `Table.format`.
        extensions: The extensions, with the leading dot, that a file in a dataset directory may have.
        matches_header: Returns whether the beginning of a file has this format. A binary format inspects
            `InputFile.first_bytes`, and a text format `InputFile.sample_lines`.
        read_table: Parses the file, usually by passing its rows to `build_table`.
    """

    name: str
    extensions: tuple[str, ...]
    matches_header: Callable[[InputFile], bool]
    read_table: Callable[[InputFile, ParseHints], "Table"]


def _read_excel(file: InputFile, hints: ParseHints) -> "Table":
    from oneshot.data.readers.excel import read_excel

    return read_excel(file, hints.min_fields)


def _is_parquet(file: InputFile) -> bool:
    # PAR1 is also the name of a gene, with which a text file may begin.
    return file.first_bytes.startswith(b"PAR1") and b"\0" in file.first_bytes


def _read_parquet(file: InputFile, hints: ParseHints) -> "Table":
    from oneshot.data.readers.parquet import read_parquet

    return read_parquet(file)


def _matches_start(pattern: re.Pattern[str], file: InputFile) -> bool:
    return pattern.match("\n".join(file.sample_statements)) is not None


def _is_rdf_xml(file: InputFile) -> bool:
    return _matches_start(_XML_START, file) and any(_RDF_NAMESPACE in line for line in file.sample_lines)


def _is_turtle(file: InputFile) -> bool:
    return file.extension in TURTLE.extensions or any(map(_TURTLE_DIRECTIVE.match, file.sample_statements))


def _is_ntriples(file: InputFile) -> bool:
    statements = file.sample_statements
    num_matches = sum(bool(_NTRIPLES_STATEMENT.fullmatch(line[:_MAX_MATCHED_LENGTH])) for line in statements)
    return file.extension in NTRIPLES.extensions or 2 * num_matches >= max(len(statements), 1)


def _read_rdf(syntax: str, file: InputFile, hints: ParseHints) -> "Table":
    from oneshot.data.readers.rdf import read_rdf

    return read_rdf(file, syntax)


def _is_json(file: InputFile) -> bool:
    return _matches_start(_JSON_START, file) or file.extension in JSON.extensions


def _read_json(file: InputFile, hints: ParseHints) -> "Table":
    from oneshot.data.readers.json_records import read_json_records

    return read_json_records(file)


def _read_delimited(file: InputFile, hints: ParseHints) -> "Table":
    from oneshot.data.readers.delimited import read_delimited

    return read_delimited(file, hints)


def _define_unsupported_format(description: str, matches_header: Callable[[InputFile], bool]) -> TableFormat:
    """Returns a format that rejects the files that it matches, which could otherwise pass for text."""

    def reject_file(file: InputFile, hints: ParseHints) -> NoReturn:
        raise OneshotError(f"{file.path} is {description}, which cannot be read. Save it as CSV or .xlsx.")

    return TableFormat(description, (), matches_header, reject_file)


EXCEL = TableFormat(
    "Excel", (".xlsx", ".xlsm"), lambda file: file.first_bytes.startswith(ZIP_SIGNATURE), _read_excel
)
PARQUET = TableFormat("Parquet", (".parquet", ".pq"), _is_parquet, _read_parquet)
RDF_XML = TableFormat("RDF", (".rdf", ".owl", ".xml"), _is_rdf_xml, partial(_read_rdf, "RDF/XML"))
TURTLE = TableFormat("RDF", (".ttl", ".trig", ".n3"), _is_turtle, partial(_read_rdf, "Turtle"))
NTRIPLES = TableFormat("RDF", (".nt", ".nq"), _is_ntriples, partial(_read_rdf, "N-Triples"))
JSON = TableFormat("JSON", (".jsonl", ".ndjson", ".json"), _is_json, _read_json)
DELIMITED_TEXT = TableFormat(
    "delimited text", (".txt", ".tsv", ".csv", ".psv", ".tab", ".triples"), lambda file: True, _read_delimited
)

# The first match is used. Binary formats come first, since inspecting a file as text consumes its stream.
TABLE_FORMATS: tuple[TableFormat, ...] = (
    EXCEL,
    PARQUET,
    _define_unsupported_format(
        "an .xls or encrypted spreadsheet", lambda file: file.first_bytes.startswith(_OLE_SIGNATURE)
    ),
    RDF_XML,
    _define_unsupported_format("XML other than RDF/XML", partial(_matches_start, _XML_START)),
    TURTLE,
    JSON,
    NTRIPLES,
    DELIMITED_TEXT,
)


def get_file_extensions() -> set[str]:
    """Returns the extensions of all formats, in lower case and with the leading dot."""
    return {extension.lower() for table_format in TABLE_FORMATS for extension in table_format.extensions}


def strip_extensions(path: Path) -> str:
    """Returns the name of a file without the extensions of its format and its compression."""
    return Path(strip_compression_extension(path.name)).stem


def read_table(
    source: Any, min_fields: int, lookup: NameLookup | None = None, encoding: str | None = None
) -> "Table":
    """Reads a file in one of the `TABLE_FORMATS`, which may be compressed, or an in-memory table.

    Args:
        source: The path of a file or of a directory of Parquet files, a DataFrame, a Series, a mapping or an
            iterable of rows.
        min_fields: The minimum number of fields that a row should have. With 1, no delimiter is required.
        lookup: The names of the graph that the file refers to, which identify the delimiter more reliably.
        encoding: The encoding of a text format. Defaults to UTF-8.

    Raises:
        OneshotError: The source is missing, empty, malformed or in an unsupported format.
    """
    if not isinstance(source, str | os.PathLike):
        from oneshot.data.readers.dataframe import read_in_memory_table

        return read_in_memory_table(source)

    path = expand_path(source)
    if not path.exists():
        hint = suggest_names(str(path), [str(sibling) for sibling in path.parent.glob("*")])
        raise OneshotError(f"There is no file {path}.{hint}")
    if path.is_dir():
        from oneshot.data.readers.parquet import read_parquet_directory

        return replace(read_parquet_directory(path), format=PARQUET.name)
    with open_decompressed(path) as open_file:
        file = InputFile(path, open_file, encoding)
        table_format = next(candidate for candidate in TABLE_FORMATS if candidate.matches_header(file))
        table = table_format.read_table(file, ParseHints(min_fields, lookup))
    return replace(table, format=table_format.name)
