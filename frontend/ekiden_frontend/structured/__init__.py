"""From a request's schema, pattern or tools to the one grammar that an engine is given."""
