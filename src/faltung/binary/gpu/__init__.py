"""Binary layers on tensor cores."""
