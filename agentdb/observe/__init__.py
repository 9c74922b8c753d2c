"""See what runs did: envelopes, status, alerts, health and exporters."""
