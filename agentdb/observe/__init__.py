"""See what runs did, and send it out: status, alerts, health, findings and exporters."""
