"""Model providers: wire formats, vendors, failover, cost and budgets. No SQL here."""
