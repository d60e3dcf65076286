"""HTTP plumbing that every route shares: access, admission, reading bodies, and writing replies and errors."""
