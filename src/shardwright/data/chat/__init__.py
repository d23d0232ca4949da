"""Conversations: normalizing records, rendering templates and finding targets."""
