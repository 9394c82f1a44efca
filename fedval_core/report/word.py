"""The report as a Word document, to take tables, figures and methods into a manuscript."""

import io
from typing import Any

import docx
from docx.document import Document as WordFile
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls, qn
from docx.shared import Inches, Mm, Pt, RGBColor
from markupsafe import Markup

from fedval_core.report.compose import compose
from fedval_core.report.display import writable
from fedval_core.report.document import Cell, FigureSpec, Paragraph, Row, Table
from fedval_core.report.figures import image
from fedval_core.results import Result

_TEXT_WIDTH, _FIGURE_HEIGHT = Mm(174), Mm(225)
_INK, _QUIET, _ACCENT = (RGBColor.from_string(each) for each in ("17222C", "52606D", "0B5D7A"))
# Name: points, colour, and points of space before and after.
_STYLES = {
    "Normal": (10, _INK, 0, 6),
    "Title": (20, _INK, 0, 8),
    "Heading 1": (14, _ACCENT, 18, 6),
    "Caption": (9.5, _INK, 12, 4),
    "Legend": (8, _QUIET, 3, 3),
    "Cell": (8, _INK, 1.5, 1.5),
    "Number": (8, _INK, 1.5, 1.5),
}


def word_document(result: Result, *, run: str = "") -> bytes:
    document, file = compose(result, run=run), _blank_file()
    title = writable(document.title)
    properties = file.core_properties
    properties.title, properties.author, properties.comments = title[:255], "fedval", ""
    file.add_paragraph(title, "Title")
    facts = " · ".join(f"{name}: {value}" for name, value in document.facts)
    file.add_paragraph(writable(facts), "Legend")
    if document.notice:
        _paragraph(file, Paragraph("", document.notice))
        file.sections[0].header.paragraphs[0].text = "Synthetic data"
    for section in document.sections:
        file.add_heading(section.title)
        for block in section.blocks:
            if isinstance(block, Paragraph):
                _paragraph(file, block)
                continue
            file.add_paragraph(writable(f"{document.labels[block]}. {block.title}"), "Caption")
            if isinstance(block, Table):
                _table(file, block)
            else:
                _figure(file, block)
    stream = io.BytesIO()
    file.save(stream)
    return stream.getvalue()


def _blank_file() -> WordFile:
    file = docx.Document()
    page = file.sections[0]
    page.page_width, page.page_height = Mm(210), Mm(297)
    page.left_margin = page.right_margin = page.top_margin = page.bottom_margin = Mm(18)
    styles: Any = file.styles
    for name, (size, colour, before, after) in _STYLES.items():
        if name not in styles:
            styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH).base_style = styles["Normal"]
        font, spacing = styles[name].font, styles[name].paragraph_format
        font.name, font.size, font.color.rgb = "Calibri", Pt(size), colour
        spacing.space_before, spacing.space_after, spacing.line_spacing = (
            Pt(before),
            Pt(after),
            1.05,
        )
    styles["Caption"].paragraph_format.keep_with_next = True
    styles["Number"].paragraph_format.alignment = WD_ALIGN_PARAGRAPH.RIGHT
    return file


def _paragraph(file: WordFile, block: Paragraph) -> None:
    paragraph = file.add_paragraph(style="Legend" if block.style == "note" else None)
    if block.lead:
        paragraph.add_run(writable(block.lead) + " ").bold = True
    paragraph.add_run(writable(block.text))


def _figure(file: WordFile, spec: FigureSpec) -> None:
    width, height = map(Inches, spec.size)
    scale = min(1, _TEXT_WIDTH / width, _FIGURE_HEIGHT / height)
    paragraph = file.add_paragraph()
    paragraph.paragraph_format.keep_with_next = True
    picture = paragraph.add_run().add_picture(
        io.BytesIO(image(spec, "png", dpi=200)), width=round(width * scale)
    )
    # python-docx has no call for alternative text.
    picture._inline.docPr.set("descr", writable(spec.title))
    file.add_paragraph(writable(spec.caption), "Legend")


def _table(file: WordFile, table: Table) -> None:
    """As XML in one piece: python-docx is slow to fill thousands of cells one by one."""
    widths = _widths(table)
    header = Row([Cell(name) for name in table.header])
    rows = [_row(table, header, widths, heading=True)]
    rows += [_row(table, each, widths) for each in table.rows]
    xml = Markup(
        '<w:tbl {}><w:tblPr><w:tblW w:w="{}" w:type="dxa"/><w:tblBorders>'
        '<w:top w:val="single" w:sz="8"/><w:bottom w:val="single" w:sz="8"/>'
        '<w:insideH w:val="single" w:sz="2" w:color="C9D0D6"/></w:tblBorders>'
        '<w:tblLayout w:type="fixed"/><w:tblCellMar><w:left w:w="60" w:type="dxa"/>'
        '<w:right w:w="60" w:type="dxa"/></w:tblCellMar></w:tblPr>'
        "<w:tblGrid>{}</w:tblGrid>{}</w:tbl>"
    ).format(
        Markup(nsdecls("w")),
        sum(widths),
        Markup().join(Markup('<w:gridCol w:w="{}"/>').format(width) for width in widths),
        Markup().join(rows),
    )
    file.element.body.find(qn("w:sectPr")).addprevious(parse_xml(writable(str(xml))))
    legend = file.add_paragraph(writable(table.legend), "Legend")
    for note, mark in table.marks.items():
        legend.add_run(f" {mark}").font.superscript = True
        legend.add_run(f"\N{NO-BREAK SPACE}{writable(note)}.")


def _widths(table: Table) -> list[int]:
    """In twentieths of a point, shared out by the length of what each column holds."""
    lengths = [max(len(word) for word in name.split()) for name in table.header]
    for row in table.rows:
        for i, cell in enumerate(row.cells if row.style != "group" else ()):
            longest = max(map(len, f"{cell.text}\n({cell.detail})".splitlines()))
            lengths[i] = max(lengths[i], longest if longest < 24 else min(24 + longest // 5, 60))
    total = sum(lengths) + 2 * len(lengths)
    return [_TEXT_WIDTH.twips * (length + 2) // total for length in lengths]


def _row(table: Table, row: Row, widths: list[int], *, heading: bool = False) -> Markup:
    group, cells = row.style == "group", []
    for i, cell in enumerate(row.cells):
        runs = [_run(cell.text, "<w:b/>" * (heading or group))]
        if cell.note:
            runs.append(_run(table.marks[cell.note], '<w:vertAlign w:val="superscript"/>'))
        if cell.detail:
            runs.append(_run(f"\n({cell.detail})", f'<w:color w:val="{_QUIET}"/>'))
        fill = "F1F5F7" if group else "FDF6E3" if cell.state == "for_authors" else ""
        cell_format = f'<w:tcW w:w="{sum(widths) if group else widths[i]}" w:type="dxa"/>'
        cell_format += f'<w:gridSpan w:val="{len(widths)}"/>' * group
        cell_format += f'<w:shd w:val="clear" w:color="auto" w:fill="{fill}"/>' * bool(fill)
        text_format = f'<w:pStyle w:val="{"Cell" if i in table.prose else "Number"}"/>'
        text_format += "<w:keepNext/>" * (heading or group)
        text_format += '<w:ind w:left="200"/>' * (row.style == "indented" and i == 0)
        cells.append(
            f"<w:tc><w:tcPr>{cell_format}</w:tcPr>"
            f"<w:p><w:pPr>{text_format}</w:pPr>{''.join(runs)}</w:p></w:tc>"
        )
    row_format = "<w:cantSplit/>" + "<w:tblHeader/>" * heading
    return Markup(f"<w:tr><w:trPr>{row_format}</w:trPr>{''.join(cells)}</w:tr>")


def _run(text: str, style: str) -> str:
    """The one place where a table's text enters the XML."""
    lines = (f'<w:t xml:space="preserve">{Markup.escape(line)}</w:t>' for line in text.split("\n"))
    return f"<w:r><w:rPr>{style}</w:rPr>{'<w:br/>'.join(lines)}</w:r>"
