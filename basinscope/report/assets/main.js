// The entry point. Subscribers run in this order: the map needs the theme, and the overlay needs the map.
import { initializeCards } from "#cards";
import { initializeControls } from "#controls";
import { initializeDetails } from "#details";
import { initializeFeatures } from "#features";
import { initializeLegend } from "#legend";
import { initializeMap } from "#map";
import { initializeOverlay } from "#overlay";
import { initializeResults } from "#results";
import { initializeRoute } from "#route";
import { initializeTable } from "#table";
import { initializeTheme } from "#theme";

initializeTheme();
initializeControls();
initializeLegend();
initializeTable();
initializeDetails();
initializeRoute();
initializeCards();
initializeFeatures();
initializeResults();
initializeMap();
initializeOverlay();
