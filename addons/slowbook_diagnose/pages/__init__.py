"""Renders a diagnosis or a trace, on its report and under a notebook's cell."""

EXTENSIONS = {
    "pages": {"diagnosis": "sections:of_a_report"},
}
