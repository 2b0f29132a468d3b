.PHONY: package

# Writes a .deb and an archive for each of ARCHES into dist/. Needs dpkg-deb.
package:
	packaging/build dist $(ARCHES)
