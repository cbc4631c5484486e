"""The methods that the paper compares with: LF-CBM, VLG-CBM and DN-CBM."""
