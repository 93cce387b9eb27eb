"""The intermediate representation: the expression graph, its types and operations, Programs and monoids."""
