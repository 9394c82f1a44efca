"""Studies, models, protocol, analyses and reports. No network, database or clock."""
