<annotation><object><name>car</name><bndbox><xmin>20</xmin><ymin>13</ymin><xmax>59</xmax><ymax>44</ymax></bndbox></object></annotation>
