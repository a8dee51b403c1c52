"""Turns the workbook's instruments on the user's own job. The workbook never imports this.

`probe/` records, `analysis/` names the causes, `fixes/` proposes, and `trying/` measures.
"""
