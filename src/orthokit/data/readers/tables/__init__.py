"""Tables that name images, as people, spreadsheets and labelling tools save them."""

from orthokit.data.readers.tables._cells import is_table, is_workbook
from orthokit.data.readers.tables._locator import Locator
from orthokit.data.readers.tables._rows import Row, Table, read_table
from orthokit.data.readers.tables._search import find_tables

__all__ = ["Locator", "Row", "Table", "find_tables", "is_table", "is_workbook", "read_table"]
