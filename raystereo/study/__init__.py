"""Study configuration, planning, execution and result storage."""
