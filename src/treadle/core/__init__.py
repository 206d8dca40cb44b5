"""What every other part needs: seeds, batch structure, devices, errors."""
