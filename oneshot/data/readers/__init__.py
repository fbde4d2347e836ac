"""Parsers for files and in-memory tables. Most of these modules import pandas, so import them lazily."""
