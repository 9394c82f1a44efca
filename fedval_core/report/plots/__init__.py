"""The figures. Each is described when the report is composed, and drawn only on demand."""
