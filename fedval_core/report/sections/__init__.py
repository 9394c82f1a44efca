"""The sections of the report. Each turns a result into blocks of the document."""
