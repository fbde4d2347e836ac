"""The named datasets: their registry, download and conversion."""
