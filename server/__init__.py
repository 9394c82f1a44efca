"""The Flask coordinator: API, pages, accounts, database and audit trail."""
