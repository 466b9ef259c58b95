"""Joins checks to a results folder: saved cases, records, replay commands and the report."""
