"""Who calls, and what it costs them: the keys file, tenants, their rates and their bills."""
