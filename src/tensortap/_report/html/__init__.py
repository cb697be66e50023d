"""The report as one HTML file that works offline."""

from tensortap._report.html.document import inline, is_page, save
from tensortap._report.html.pages import Page, of_report, of_summary, of_trace

__all__ = ["Page", "inline", "is_page", "of_report", "of_summary", "of_trace", "save"]
