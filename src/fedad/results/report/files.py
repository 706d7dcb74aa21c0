"""Writing a report: the page, and each table and figure as files of its own."""

import base64
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedad.files import Outputs, write_outputs
from fedad.results.report.figure import Figure
from fedad.results.report.sections import Chapter
from fedad.results.report.table import ReportTable, latex, markdown

PAGE = "report.html"
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage[T1]{fontenc}
\usepackage{lmodern,booktabs,graphicx}"""


def write(output: Path, title: str, chapters: Sequence[Chapter], omitted: ReportTable) -> None:
    """Write all files or none, and replace only those of an earlier report."""
    files = dict(_files(title, chapters, omitted))
    write_outputs(Outputs(output, "report", files, unrecorded=lambda: _unrecorded(output)))


def _unrecorded(output: Path) -> list[str]:
    """The files that fedad 0.1.0 listed as its own, unless they were edited since."""
    record = output / ".written.json"
    try:
        names, written = json.loads(record.read_bytes()), record.stat().st_mtime
        present = [name for name in names if (output / name).is_file()]
    except (OSError, ValueError, TypeError):
        return []
    return [record.name, *(name for name in present if (output / name).stat().st_mtime <= written)]


def _files(
    title: str, chapters: Sequence[Chapter], omitted: ReportTable
) -> Iterator[tuple[str, str | bytes]]:
    body = []
    for chapter in chapters:
        prefix = chapter.prefix
        yield f"{prefix}methods.md", "\n\n".join(map(markdown, chapter.methods)) + "\n"
        yield f"{prefix}methods.tex", "\n\n".join(map(latex, chapter.methods)) + "\n"
        points = [rf"\item {{}}{latex(text)}" for text in [*chapter.caveats, *chapter.findings]]
        body += [rf"\section*{{{latex(chapter.name)}}}", latex(chapter.scope)]
        body += [r"\begin{itemize}", *points, r"\end{itemize}"]
        body.append(rf"\subsection*{{Methods}}\input{{{prefix}methods}}")
        for item in (item for section in chapter.sections for item in section.items):
            if isinstance(item, ReportTable):
                yield from _table(item, prefix)
                # A long table is many floats, and LaTeX holds only so many at a time.
                flush = r"\clearpage" if len(item.rows) > 20 else ""
                body.append(rf"\input{{tables/{prefix}{item.name}}}{flush}")
            elif isinstance(item, Figure):
                yield f"figures/{prefix}{item.name}.png", item.png
                yield f"figures/{prefix}{item.name}.pdf", item.pdf
                body.append(
                    rf"\begin{{figure}}[!htbp]\centering"
                    rf"\includegraphics[scale=0.95]{{figures/{prefix}{item.name}}}"
                    rf"\caption{{{latex(item.caption)}}}\end{{figure}}"
                )
            elif item and item not in chapter.methods:
                body.append(rf"\par {latex(item)}")
        body.append(r"\clearpage")
    if omitted.rows:
        yield from _table(omitted, "")
        body.append(rf"\input{{tables/{omitted.name}}}")
    page = _page(title, chapters, omitted)
    # pdfLaTeX stops at a letter that it has no font for. Show such a letter's code instead.
    codes = sorted(code for code in map(ord, set(page)) if code > 0xFF)
    letters = [
        rf"\ifdefined\DeclareUnicodeCharacter\ifcsname u8:\detokenize{{{chr(code)}}}\endcsname\else"
        rf"\DeclareUnicodeCharacter{{{code:04X}}}{{(U+{code:04X})}}\fi\fi"
        for code in codes
    ]
    document = [_PREAMBLE, *letters, r"\begin{document}", *body, r"\end{document}", ""]
    yield "report.tex", "\n".join(document)
    yield PAGE, page


def _table(table: ReportTable, prefix: str) -> Iterator[tuple[str, str]]:
    stem = f"tables/{prefix}{table.name}"
    yield f"{stem}.csv", table.csv()
    yield f"{stem}.md", table.markdown()
    yield f"{stem}.tex", table.latex(prefix)


def _page(title: str, chapters: Sequence[Chapter], omitted: ReportTable) -> str:
    templates = Environment(
        loader=PackageLoader("fedad.results.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    templates.tests["figure"] = lambda item: isinstance(item, Figure)
    page = templates.get_template("page.html")
    return page.render(title=title, chapters=chapters, omitted=omitted, zip=zip)
