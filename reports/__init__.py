"""Records in, one offline HTML file out."""

from shardcheck.reports.page import write_report

__all__ = ["write_report"]
