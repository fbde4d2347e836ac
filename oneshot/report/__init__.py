"""Output for people to read: HTML reports, plots, table files and the leaderboard form."""
