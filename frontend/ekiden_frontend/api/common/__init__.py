"""What the generating routes of every dialect share: their common fields, and the way from a body to a reply."""
