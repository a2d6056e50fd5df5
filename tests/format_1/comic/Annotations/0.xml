<annotation><object><name>car</name><bndbox><xmin>11</xmin><ymin>13</ymin><xmax>50</xmax><ymax>44</ymax></bndbox></object></annotation>
