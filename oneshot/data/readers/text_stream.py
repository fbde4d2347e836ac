"""Decoding an input file in blocks of a few megabytes."""

import io
import itertools
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from oneshot.data import limits
from oneshot.data.readers.compression import OpenFile, open_decompressed, strip_compression_extension
from oneshot.errors import OneshotError

_BLOCK_SIZE = 4 << 20  # Characters, or bytes, that are read at a time.
_DEFAULT_ENCODING = "UTF-8"
_BYTE_ORDER_MARK = "\ufeff"
# The sizes of the samples from which the format and the dialect are inferred.
_NUM_SAMPLE_BYTES = 4096
_NUM_SAMPLE_LINES = 200
_MAX_SAMPLE_LINE_LENGTH = 100_000


class TextBlock(NamedTuple):
    """Consecutive complete lines of a file.

    Attributes:
        first_line_number: The 1-based number of the first line.
        content: UTF-8 bytes in which every line ends with a line feed.
    """

    first_line_number: int
    content: bytes


class InputFile:
    """An open file whose beginning can be inspected before it is parsed. It never seeks, so it may be a pipe.

    Args:
        path: The path of the file.
        open_file: The result of `open_decompressed`.
        encoding: The name of the text encoding. Defaults to UTF-8.

    Attributes:
        stream: The decompressed bytes.
        first_bytes: The first few kilobytes of `stream`, which reading them does not consume.
        extension: The extension before that of the compression, in lower case and with the leading dot.
    """

    def __init__(self, path: Path, open_file: OpenFile, encoding: str | None = None) -> None:
        self.path = path
        self.stream = open_file.stream
        self.first_bytes = self.stream.peek(_NUM_SAMPLE_BYTES)[:_NUM_SAMPLE_BYTES]
        self.extension = Path(strip_compression_extension(open_file.name)).suffix.lower()
        self._remaining_blocks = _iter_text_blocks(path, open_file, encoding)

    @cached_property
    def sample_lines(self) -> list[str]:
        """The first non-blank lines. This consumes `stream`, so parse the file with `iter_blocks` afterward.

        Raises:
            OneshotError: The file is empty or cannot be decoded.
        """
        lines = (line.decode().removesuffix("\n") for line in io.BytesIO(self._first_block.content))
        first_lines = itertools.islice(filter(str.strip, lines), _NUM_SAMPLE_LINES)
        return [line[:_MAX_SAMPLE_LINE_LENGTH] for line in first_lines]

    @cached_property
    def sample_statements(self) -> list[str]:
        """The `sample_lines` that are not comments, without surrounding whitespace."""
        return [line for line in map(str.strip, self.sample_lines) if not line.startswith("#")]

    def iter_blocks(self) -> Iterator[TextBlock]:
        """Returns an iterator over the whole text, including the sampled lines. Call it only once."""
        return itertools.chain([self._first_block], self._remaining_blocks)

    @cached_property
    def _first_block(self) -> TextBlock:
        """The first block that is not blank."""
        for block in self._remaining_blocks:
            if block.content.decode().strip():
                return block
        raise OneshotError(f"{self.path} is empty.")


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Returns the lines of a text file, without trailing blank lines."""
    with open_decompressed(path) as open_file:
        content = b"".join(block.content for block in _iter_text_blocks(path, open_file, encoding))
    return content.decode().rstrip().split("\n")


def _iter_text_blocks(path: Path, open_file: OpenFile, encoding: str | None) -> Iterator[TextBlock]:
    """Yields the text of a file with normalized line endings and without byte-order marks.

    Raises:
        OneshotError: The file cannot be decoded, or exceeds the limit on line length or line count.
    """
    encoding = encoding or _DEFAULT_ENCODING
    line_number = 1
    try:
        # The decoder reads ahead, so invalid bytes pass through it and are detected later, with their line.
        with io.TextIOWrapper(open_file.stream, encoding, "surrogateescape") as text_stream:
            while text := text_stream.read(_BLOCK_SIZE):
                text += text_stream.readline(limits.MAX_LINE_LENGTH)
                content = _encode_block(path, text, line_number, encoding)
                num_lines = content.count(b"\n")
                if line_number == 1 and path.is_file():
                    _check_total_line_count(path, lines_per_byte=num_lines / open_file.raw_stream.tell())
                limits.check_count(str(path), line_number - 1 + num_lines, limits.MAX_ROWS, "lines")
                yield TextBlock(line_number, content if content.endswith(b"\n") else content + b"\n")
                line_number += num_lines
    except LookupError as error:
        raise OneshotError(
            f"--encoding must name a text encoding, such as cp1252 or utf-16, got {encoding!r}."
        ) from error
    except UnicodeError as error:
        raise OneshotError(f"{path}: {_format_decoding_error(encoding)}") from error


def _encode_block(path: Path, text: str, first_line_number: int, encoding: str) -> bytes:
    """Validates the `text` of one block, and returns it as UTF-8 without byte-order marks."""
    # Concatenating files leaves byte-order marks at the start of later lines too.
    text = text.replace(f"\n{_BYTE_ORDER_MARK}", "\n")
    if len(text) - text.rfind("\n") > limits.MAX_LINE_LENGTH:
        line_number = first_line_number + text.count("\n")
        raise OneshotError(
            f"{path}, line {line_number} is past the limit of {limits.MAX_LINE_LENGTH:,} characters. "
            "Put one triple on each line."
        )
    if "\0" in text:
        raise OneshotError(
            f"{path} holds zero bytes, so it is not {encoding} text. If it is text, pass its encoding, such "
            "as --encoding utf-16. If it is an archive or another binary format, export it as CSV."
        )
    try:
        return text.removeprefix(_BYTE_ORDER_MARK).encode()
    except UnicodeEncodeError as error:
        line_number = first_line_number + text.count("\n", 0, error.start)
        raise OneshotError(f"{path}, line {line_number}: {_format_decoding_error(encoding)}") from error


def _format_decoding_error(encoding: str) -> str:
    return (
        f"this is not {encoding} text. Pass the file's encoding with --encoding NAME, such as "
        "--encoding cp1252 for a Western European export from Windows."
    )


def _check_total_line_count(path: Path, lines_per_byte: float) -> None:
    """Counts the lines of a file that may exceed the limit. Counting is much faster than parsing."""
    estimated_num_lines = lines_per_byte * path.stat().st_size
    if estimated_num_lines <= limits.MAX_ROWS / 2:
        return
    with open_decompressed(path) as open_file:
        num_lines = 0
        while content := open_file.stream.read(_BLOCK_SIZE):
            num_lines += content.count(b"\n")
            limits.check_count(str(path), num_lines, limits.MAX_ROWS, "lines")
