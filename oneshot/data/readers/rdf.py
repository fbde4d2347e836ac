"""Reading N-Triples, N-Quads, Turtle, TriG and RDF/XML into a `Table`."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import Any
from xml.parsers import expat

import numpy as np
import pyarrow as pa
from pyoxigraph import NamedNode, RdfFormat, parse

from oneshot.data import limits
from oneshot.data.readers.column_roles import ROLES
from oneshot.data.readers.table import ROW_CHUNK_SIZE, STRING_TYPE, RowChunk, Table, build_table
from oneshot.data.readers.text_stream import InputFile
from oneshot.errors import OneshotError

# N-Quads and TriG are supersets of N-Triples and Turtle.
_PARSER_FORMATS = {"N-Triples": RdfFormat.N_QUADS, "Turtle": RdfFormat.TRIG, "RDF/XML": RdfFormat.RDF_XML}
_XML_DECLARATION = re.compile(rb"\A(\s*)<\?xml[^>]*>")
_MAX_ENTITY_LENGTH = 2000  # Characters. In RDF/XML, an XML entity abbreviates a namespace.
_RANDOM_BLANK_NODE = re.compile(r"_:[0-9a-f]{24,32}")


class _BlockReader(io.RawIOBase):
    """Presents blocks of bytes as a stream."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._buffer = io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        while not (num_bytes := self._buffer.readinto(buffer)) and (block := next(self._blocks, None)):
            self._buffer = io.BytesIO(block)
        return num_bytes


def read_rdf(file: InputFile, syntax: str) -> Table:
    """Reads the columns head, relation and tail. Graph names are ignored.

    An IRI loses its angle brackets. A literal keeps its quotes and tags, so that it cannot equal an IRI.

    Args:
        file: The open file.
        syntax: "N-Triples", "Turtle" or "RDF/XML".

    Raises:
        OneshotError: The file is not valid in this syntax, or has too many triples.
    """
    try:
        return build_table(str(file.path), _iter_row_chunks(file, syntax), "triple", list(ROLES))
    except expat.ExpatError as error:
        raise OneshotError(f"{file.path} is not valid {syntax}: {error}.") from error
    except SyntaxError as error:
        location = f"{file.path}, line {error.lineno}" if error.lineno else file.path
        reason = error.msg.split(": ", 1)[-1] if error.lineno else error.msg
        raise OneshotError(f"{location} is not valid {syntax}: {reason}.") from error


def _iter_contents(file: InputFile) -> Iterator[bytes]:
    """Yields the text of `file` as UTF-8, with its line numbers preserved."""
    blocks = file.iter_blocks()
    first_block = next(blocks)
    # An XML declaration may name the encoding that the text had before it was decoded.
    yield b"\n" * (first_block.first_line_number - 1) + _XML_DECLARATION.sub(rb"\1", first_block.content)
    for block in blocks:
        yield block.content


def _validate_xml(contents: Iterator[bytes]) -> Iterator[bytes]:
    """Passes `contents` through expat, because the RDF parser accepts a truncated document."""
    entity_lengths: dict[str, int] = {}

    def check_entity(name: str, is_parameter: bool, value: str | None, *identifiers: Any) -> None:
        """Limits the expansion of an entity, which the RDF parser performs even if the entity is unused."""
        references = re.findall(r"&([^&;]+);", value or "")
        entity_lengths[name] = len(value or "") + sum(entity_lengths.get(other, 0) for other in references)
        if entity_lengths[name] > _MAX_ENTITY_LENGTH:
            raise SyntaxError(
                f"the XML entity {name!r} expands to more than {_MAX_ENTITY_LENGTH:,} characters"
            )

    parser = expat.ParserCreate()
    parser.EntityDeclHandler = check_entity
    for content in contents:
        parser.Parse(content)
        yield content
    parser.Parse(b"", True)


def _iter_row_chunks(file: InputFile, syntax: str) -> Iterator[RowChunk]:
    contents = _iter_contents(file)
    stream: Any = _BlockReader(_validate_xml(contents) if syntax == "RDF/XML" else contents)
    quads = parse(stream, _PARSER_FORMATS[syntax], lenient=True)
    blank_node_names: dict[str, str] = {}

    def format_term(term: Any) -> str:
        """Formats a literal or a blank node. The parser's random names would differ between two loads."""
        text = str(term)
        if syntax == "N-Triples" or not _RANDOM_BLANK_NODE.fullmatch(text):
            return text
        return blank_node_names.setdefault(text, f"_:{file.path.name}-{len(blank_node_names) + 1}")

    num_triples = 0
    while terms := [
        term.value if type(term) is NamedNode else format_term(term)
        for quad in itertools.islice(quads, ROW_CHUNK_SIZE)
        for term in (quad.subject, quad.predicate, quad.object)
    ]:
        columns = [pa.array(terms[column::3], STRING_TYPE) for column in range(3)]
        yield RowChunk(num_triples + 1 + np.arange(len(columns[0])), columns)
        num_triples += len(columns[0])
        limits.check_count(str(file.path), num_triples, limits.MAX_ROWS, "triples")
