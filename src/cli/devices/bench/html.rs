//! The findings as one page that needs no other file.

use std::ops::Range;

use anyhow::Result;
use joulemux_protocol::Method;
use plotters::prelude::*;

use super::findings::{BenchRow, Findings};
use super::text;
use crate::cli::report;

const PAGE: &str = include_str!("page.html");
/// Okabe and Ito's colours, which people with a colour deficiency can tell apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];

/// What a plot shows of a row: the least, the middle and the greatest, in millionths of its unit.
struct Measure {
    name: &'static str,
    figures: fn(&BenchRow) -> [f64; 3],
    unit: &'static str,
}

const MEASURES: [Measure; 2] = [
    Measure {
        name: "energy",
        figures: |row| {
            let energy_uj = row.energy_uj();
            let uncertainty_uj = row.result.energy.uncertainty_uj as f64;
            // An estimate's interval can reach below zero, which a logarithmic axis cannot show.
            [(energy_uj - uncertainty_uj).max(energy_uj / 4.0), energy_uj, energy_uj + uncertainty_uj]
        },
        unit: "J",
    },
    Measure {
        name: "time",
        figures: |BenchRow { result, .. }| {
            [result.min_ns, result.median_ns, result.max_ns].map(|ns| ns.max(1) as f64 / 1e3)
        },
        unit: "s",
    },
];

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn elements(tag: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    texts.into_iter().map(|text| format!("<{tag}>{}</{tag}>", escape(text.as_ref()))).collect()
}

pub(super) fn page(findings: &Findings) -> Result<String> {
    let fabrics: Vec<&str> = findings.fabrics.iter().map(|fabric| &*fabric.id).collect();
    let mut plots = String::new();
    for rows in findings.results.chunk_by(|a, b| a.operation == b.operation) {
        for measure in &MEASURES {
            plots += &plot(rows, measure, &fabrics)?;
        }
    }
    let devices = findings.fabrics.iter().filter_map(|fabric| {
        Some(format!(
            "{}: {} ({}), metered by {}",
            fabric.id,
            fabric.device.as_ref()?,
            fabric.driver.as_ref()?,
            fabric.meter.as_ref()?.source
        ))
    });
    let rows: String =
        findings.results.iter().map(|row| format!("<tr>{}</tr>\n", elements("td", text::cells(row)))).collect();
    let verdict = if findings.digests_agree { "" } else { "<p class=\"fault\">The fabrics' outputs differ.</p>" };
    let body = format!(
        "{verdict}<ul>{}</ul>\n<div class=\"plots\">{plots}</div>\n<div class=\"scroll\"><table><tr>{}</tr>\n{rows}</table></div>\n<ul>{}</ul>",
        elements("li", devices),
        elements("th", text::HEADER),
        elements("li", text::notes(findings)),
    );
    Ok(PAGE.replace("{{body}}", &body))
}

/// The range of a logarithmic axis, with a margin around these values.
fn axis_range(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let least = values.clone().fold(f64::MAX, f64::min);
    let greatest = values.fold(0.0, f64::max);
    least / 1.6..greatest * 1.6
}

fn plot(rows: &[BenchRow], measure: &Measure, fabrics: &[&str]) -> Result<String> {
    let sizes = axis_range(rows.iter().map(|row| row.scale)).log_scale();
    let heights = axis_range(rows.iter().flat_map(measure.figures)).log_scale();
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (460, 320)).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("{}: {} of one run", rows[0].operation, measure.name), ("sans-serif", 18))
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(70)
        .build_cartesian_2d(sizes, heights)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 14))
        .x_desc(format!("size ({})", rows[0].scale_unit))
        .x_label_formatter(&|scale| format!("{}", *scale as f32))
        .y_label_formatter(&|millionths| report::quantity(millionths.round() as u64, measure.unit))
        .draw()?;
    for (fabric, colour) in fabrics.iter().zip(COLOURS.into_iter().cycle()) {
        let own: Vec<&BenchRow> = rows.iter().filter(|row| row.result.fabric == *fabric).collect();
        if own.is_empty() {
            continue;
        }
        let is_estimate = measure.unit == "J" && own.iter().any(|row| row.result.energy.method == Method::Estimated);
        let points = own.iter().map(|row| (row.scale, (measure.figures)(row)[1]));
        let stroke = colour.stroke_width(2);
        let line = if is_estimate {
            chart.draw_series(DashedLineSeries::new(points, 4, 5, stroke))?
        } else {
            chart.draw_series(LineSeries::new(points, stroke))?
        };
        line.label(format!("{fabric}{}", if is_estimate { " (estimated)" } else { "" }))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], stroke));
        chart.draw_series(own.iter().map(|row| {
            let [least, middle, greatest] = (measure.figures)(row);
            ErrorBar::new_vertical(row.scale, least, middle, greatest, colour.filled(), 7)
        }))?;
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 14)).draw()?;
    area.present()?;
    drop(chart);
    drop(area);
    Ok(svg)
}
