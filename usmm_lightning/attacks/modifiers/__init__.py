"""The built-in backward modifiers, grouped by the operation that they change."""
