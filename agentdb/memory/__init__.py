"""Memory tiers, conversations, decisions, the knowledge graph, and recall across them."""
